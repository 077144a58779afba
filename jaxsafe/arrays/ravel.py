"""From a pytree to one vector and its layout."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, PyTree

from .basics import on_device
from .layout import Field, Fixed, Layout


def _dtypes(tree: PyTree) -> Iterator[np.dtype | None]:
    """For each leaf, its dtype if it goes in the vector. A Python float in a module does not."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, eqx.Module)):
        for leaf in jax.tree.leaves(node):
            if isinstance(leaf, jax.Array | np.ndarray | np.generic):
                yield leaf.dtype if jax.dtypes.issubdtype(leaf.dtype, jnp.inexact) else None
            else:
                is_parameter = isinstance(leaf, float | complex) and leaf is node
                yield jax.dtypes.canonicalize_dtype(type(leaf)) if is_parameter else None


def _common(dtypes: set[np.dtype]) -> np.dtype:
    """The vector's dtype, which holds every one of `dtypes` exactly."""
    if len(dtypes) <= 1:
        return jax.dtypes.canonicalize_dtype(next(iter(dtypes), float))
    widest = max(np.dtype(np.float32), *dtypes, key=lambda dtype: dtype.itemsize)
    names = " and ".join(sorted(map(str, dtypes)))
    if len({jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes}) > 1:
        raise TypeError(f"One vector cannot hold both {names}. Flatten them separately.")
    if jax.dtypes.canonicalize_dtype(widest) != widest:
        raise TypeError(
            f"A vector of {names} leaves would lose digits without jax_enable_x64. "
            "Set that, or cast the leaves to one dtype first."
        )
    return widest


@functools.partial(jax.jit, static_argnums=1)
def _join(arrays: list[Array], dtype: np.dtype) -> Inexact[Array, " n"]:
    return jnp.concatenate([jnp.zeros(0, dtype), *(a.ravel().astype(dtype) for a in arrays)])


def ravel(tree: PyTree) -> tuple[Inexact[Array, " n"], Layout]:
    leaves, structure = jax.tree.flatten(tree)
    dtypes = list(_dtypes(tree))
    distinct = {dtype for dtype in dtypes if dtype is not None}
    common = _common(distinct)
    entries: list[Field | Fixed] = []
    arrays: list[Any] = []
    for leaf, dtype in zip(leaves, dtypes):
        if dtype is None:
            entries.append(Fixed.of(leaf))
        else:
            is_narrower = len(distinct) > 1 and dtype != common
            entries.append(Field(np.shape(leaf), dtype if is_narrower else None))
            arrays.append(on_device(leaf))
    return _join(arrays, common), Layout(structure, entries)
