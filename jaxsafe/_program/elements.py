"""Recognise a primitive that reads or writes single elements of an array."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._internals.names import READ_PRIMITIVES as READS
from .._internals.names import WRITE_PRIMITIVES as WRITES

__all__ = ["READS", "WRITES", "Access", "element_access", "single_element"]


class Access(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the array, for one example of any `vmap`."""
    elements: int
    """How many single elements the primitive yields or stores."""


def _piece(name: str, shapes: Sequence[tuple[int, ...]], params: Mapping[str, Any]) -> list[int]:
    """The shape of what is read or written, with the array's own rank; empty if it is many."""
    piece = list(shapes[0])
    if name == "slice":
        strides = params["strides"] or [1] * len(piece)
        bounds = zip(params["start_indices"], params["limit_indices"], strides)
        return [len(range(*bound)) for bound in bounds]
    if name == "dynamic_slice":
        return list(params["slice_sizes"])
    if name == "dynamic_update_slice":
        return list(shapes[1])
    if name in ("unstack", "split"):
        piece[params["axis"]] = max(params.get("sizes", [1]))
        return piece
    numbers = params["dimension_numbers"]
    batched = numbers.operand_batching_dims
    if math.prod(shapes[1][:-1]) != math.prod(piece[axis] for axis in batched):
        return []
    if name == "gather":
        return [n if i in batched else params["slice_sizes"][i] for i, n in enumerate(piece)]
    window = iter(shapes[2][axis] for axis in numbers.update_window_dims)
    dropped = numbers.inserted_window_dims
    return [n if i in batched else 1 if i in dropped else next(window) for i, n in enumerate(piece)]


def single_element(shape: Sequence[int], piece: Sequence[int], vmaps: int) -> Access | None:
    """An `Access` if `piece` is one element per example; `vmap` puts its axes first."""
    for axes in range(min(vmaps, len(shape)) + 1):
        is_one = tuple(piece[:axes]) == tuple(shape[:axes]) and math.prod(piece[axes:]) == 1
        if piece and is_one and math.prod(shape[axes:]) > 1:
            return Access(tuple(shape[axes:]), 1)
    return None


def element_access(
    name: str, avals: Sequence[Any], params: Mapping[str, Any], vmaps: int
) -> Access | None:
    """What a primitive of `READS` or `WRITES` does, if it works on single elements."""
    if jax.dtypes.issubdtype(avals[0].dtype, jax.dtypes.prng_key):
        return None  # keys are meant to be handed out one by one
    shapes = [aval.shape for aval in avals]
    access = single_element(shapes[0], _piece(name, shapes, params), vmaps)
    if access and name in ("unstack", "split"):
        return access._replace(elements=shapes[0][params["axis"]])
    return access
