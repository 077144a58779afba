"""`FlatParams`: a vector whose parts have names. `layout.py` maps the names to positions."""

import functools
import math
import operator
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Inexact, PyTree

from .basics import describe, is_array_like, is_integer, making_constants, on_device
from .layout import Field, Layout, spell
from .ravel import ravel
from .sharding import axes_of, partitioned, split_over


@functools.partial(jax.jit, static_argnums=1)
def _split(data: Inexact[Array, "*batch n"], layout: Layout) -> list[Array]:
    """Cut the vector into its fields, each with its own shape and dtype."""
    # The gradient of one split is one concatenate. With a slice per field, it would be a
    # zero-padded copy of the whole vector per field.
    fields = [leaf for leaf in layout.leaves if isinstance(leaf, Field)]
    data = partitioned(lambda data: data, split_over(axes_of(data)[:-1]), data)
    pieces = jax.lax.split(data, [f.size for f in fields], data.ndim - 1) if fields else ()
    return [
        piece.reshape(data.shape[:-1] + field.shape).astype(field.dtype or data.dtype)
        for piece, field in zip(pieces, fields)
    ]


@functools.partial(jax.jit, static_argnums=2)
def _slice(data: Array, start: Array, size: int) -> Array:
    """A range of the vector. `start` is traced, so all ranges of one size share a compilation."""
    cut = lambda data, start: jax.lax.dynamic_slice_in_dim(data, start, size, -1)
    return partitioned(cut, split_over(axes_of(data)[:-1]), data, start)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _update(data: Array, start: Array, value: Array, field: Field, adds: bool) -> Array:
    """Write `value` into the field at `start`, or add it to the field if `adds`."""

    def update(data: Array, start: Array, value: Array) -> Array:
        batch = data.shape[:-1]
        value = jnp.broadcast_to(value, batch + field.shape)
        value = value.reshape(*batch, field.size).astype(data.dtype)
        value = value + _slice(data, start, field.size) if adds else value
        return jax.lax.dynamic_update_slice_in_dim(data, value, start, -1)

    return partitioned(update, split_over(axes_of(data)), data, start, value)


def _arithmetic(op: Callable[[Any, Any], Array], reflected: bool = False) -> Callable[..., Any]:
    """An operator method that applies `op` to the vector and keeps the layout."""

    def method(self: "FlatParams", other: Any) -> "FlatParams":
        if isinstance(other, FlatParams):
            _require_same_layout(self._layout, other._layout)
            other = other.data
        elif not is_array_like(other):
            return NotImplemented
        other = on_device(other) if isinstance(other, np.ndarray) else other
        with making_constants():
            return self.with_data(op(other, self.data) if reflected else op(self.data, other))

    return method


def _require_same_layout(mine: Layout, theirs: Layout) -> None:
    if mine != theirs:
        raise ValueError(
            f"These FlatParams have different layouts: {mine.first_difference(theirs)}. "
            "Flatten both from trees of one structure."
        )


@jax.tree_util.register_pytree_with_keys_class
class FlatParams:
    """One vector with the names of a pytree. Make one with `flatten`, not with the constructor.

    It is a pytree whose only leaf is `.data`. `p.name`, `p["name"]`, `p[0]` and `p["a.b[0]"]` give
    an array for a leaf, and a `FlatParams` for a container. Arithmetic applies to the vector and
    keeps the names; it raises `ValueError` for two different layouts.

    ```python
    p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
    assert p.data.tolist() == [0, 1, 1] and (p + p).w.tolist() == [2, 2]
    ```
    """

    __slots__ = ("_data", "_layout", "_leaves", "_origin")
    __array_ufunc__ = None  # makes NumPy arrays defer to the operators below
    _data: Any
    _layout: Layout
    # The cached result of `_split`, and the trace that it was computed in.
    _leaves: tuple[Any, list[Any]] | None
    # For a view such as `p.layers`: the whole parameters, and the index of the view's first leaf.
    # A view's `_data` is None.
    _origin: "tuple[FlatParams, int] | None"

    def __init__(self, data: Any, layout: Layout, origin: "tuple[FlatParams, int] | None" = None):
        for name, value in zip(self.__slots__, (data, layout, None, origin)):
            object.__setattr__(self, name, value)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Layout]:
        """For JAX's pytree protocol: the vector under the key `data`, and the static layout."""
        return [(jax.tree_util.GetAttrKey("data"), self.data)], self._layout

    def tree_flatten(self) -> tuple[list[Any], Layout]:
        """For JAX's pytree protocol: the vector, and the static layout."""
        return [self.data], self._layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> "FlatParams":
        """For JAX's pytree protocol. It checks nothing, since JAX also passes placeholders."""
        (data,) = leaves
        return cls(data, layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return FlatParams, (self.data, self._layout)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"FlatParams is immutable. Write p = p.at[{name!r}].set(value).")

    @property
    def data(self) -> Inexact[Array, "*batch n"]:
        """The vector, in the order of `ravel_pytree`."""
        if self._origin is None:
            return self._data
        root, first = self._origin
        with making_constants():
            return _slice(root.data, root._layout.offsets[first], self._layout.size)

    def _checked(self) -> "FlatParams":
        if np.shape(self._data)[-1:] != (self._layout.size,):
            raise ValueError(
                f"These FlatParams need a vector of length {self._layout.size} on the last axis, "
                f"but got {describe(self._data)}."
            )
        return self

    def with_data(self, data: Inexact[Array, "*batch n"]) -> "FlatParams":
        """Put the same names on another vector, such as one from an optimiser of plain arrays.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.with_data(jnp.array([4.0, 5.0, 6.0])).w.tolist() == [5, 6]
        ```

        Args:
            data: A vector as long as `.data`. Any leading axes become leading axes of every field.

        Returns:
            A `FlatParams` with this layout and that vector.

        Raises:
            TypeError: If `data` is not a floating-point array.
            ValueError: If its last axis has another length.
        """
        if not is_array_like(data) or not jnp.issubdtype(jnp.result_type(data), jnp.inexact):
            raise TypeError(f"with_data expected a floating-point array, but got {describe(data)}.")
        return FlatParams(on_device(data), self._layout)._checked()

    def _all_leaves(self) -> list[Any]:
        """The leaves of the pytree. While tracing, the vector is split once for all reads."""
        if self._origin and isinstance(self._origin[0]._data, jax.core.Tracer):
            root, first = self._origin
            return root._all_leaves()[first : first + len(self._layout.leaves)]
        # The cached leaves are tracers, so they are valid only in the trace that made them.
        trace = get_opaque_trace_state()
        if self._leaves and self._leaves[0] == trace:
            return self._leaves[1]
        data = self.data if self._origin else self._checked().data
        arrays = iter(_split(on_device(data), self._layout))
        leaves = [next(arrays) if isinstance(x, Field) else x.value for x in self._layout.leaves]
        if isinstance(self._data, jax.core.Tracer):
            object.__setattr__(self, "_leaves", (trace, leaves))
        return leaves

    def unflatten(self) -> PyTree:
        """Rebuild the pytree from the vector.

        ```python
        tree = jaxsafe.flatten({"w": jnp.ones(2), "steps": 3}).unflatten()
        assert tree["w"].tolist() == [1, 1] and tree["steps"] == 3
        ```

        Returns:
            The pytree, with the leaves that are not in the vector exactly as they were.

        Raises:
            ValueError: If the vector no longer has its length, as after a `jax.tree.map` that sums.
        """
        return jax.tree.unflatten(self._layout.structure, self._all_leaves())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module that was flattened, with the parameters in the vector.

        ```python
        p = jaxsafe.flatten(jax.tree_util.Partial(jnp.add, jnp.ones(2)))
        assert p(jnp.ones(2)).tolist() == [2, 2]
        ```

        Args:
            *args: Passed on to the module.
            **kwargs: Likewise.

        Returns:
            What the module returns.

        Raises:
            TypeError: If the pytree is not callable.
        """
        return self.unflatten()(*args, **kwargs)

    def _part(self, name: Any) -> "FlatParams":
        """A view of the named part, which copies nothing until its data or leaves are read."""
        if isinstance(name, slice | list | jax.Array | np.ndarray):
            raise TypeError(
                f"Expected a name, but got {describe(name)}. For positions, index .data."
            )
        layout, first = self._layout.find(name)
        root, start = self._origin or (self._checked(), 0)
        return FlatParams(None, layout, (root, start + first))

    def __getitem__(self, name: Any) -> Any:
        """Read a part by name.

        ```python
        p = jaxsafe.flatten({"layers": [jnp.zeros(1), jnp.ones(2)]})
        assert p["layers[1]"].tolist() == p["layers"][1].tolist() == [1, 1]
        ```

        Args:
            name: A key, a path such as `"layers[0].weight"`, or a tuple of keys.

        Returns:
            The value of a leaf, or the `FlatParams` of a container.

        Raises:
            KeyError: If there is no such name.
            TypeError: If `name` is a slice, a list or an array. For positions, index `.data`.
        """
        part = self._part(name)
        return part if part._layout.children else part.unflatten()

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        if name in self._layout.children:
            return self[name]
        node = self._layout.structure.node_data()
        if node and name in getattr(node[0], "__dataclass_fields__", ()):  # a static field
            return getattr(self.unflatten(), name)
        names = ", ".join(map(str, self._layout.children)) or "none"
        raise AttributeError(f"These parameters have no {name!r}. The names are: {names}.")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(k for k in self._layout.children if isinstance(k, str))]

    def __iter__(self) -> Iterator[Any]:
        """As the flattened container would: the keys of a dict, and otherwise the children."""
        node = self._layout.structure.node_data()
        names = self._layout.children
        return iter(names) if node and issubclass(node[0], dict) else map(self.__getitem__, names)

    def __len__(self) -> int:
        return len(self._layout.children)

    @property
    def at(self) -> "_At":
        """`p.at[name].set(value)` and `p.at[name].add(value)` give an updated copy.

        `value` is a scalar or an array of the field's shape; for a container, a scalar, a vector or
        a pytree of its structure.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.at["b"].set(5.0).at["w"].add(1.0).data.tolist() == [5, 2, 2]
        ```

        Raises:
            KeyError: From `set` and `add`, if there is no such name.
            TypeError: If the part is not in the vector, or its dtype cannot hold the value's.
            ValueError: If the value has another shape or structure.
        """
        return _At(self)

    def select(self, *names: Any) -> "FlatParams":
        """Copy some parts into a vector of their own.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.select("w", "b").data.tolist() == [1, 1, 0]
        ```

        Args:
            *names: Keys or paths, as for `p[name]`.

        Returns:
            A `FlatParams` of only those parts, each under the name given, in that order.

        Raises:
            KeyError: If there is no such name.
            TypeError: If a name is a slice, a list or an array.
        """
        return flatten(OrderedDict((name, self._part(name).unflatten()) for name in names))

    def labels(self) -> list[str]:
        """Name every position in the vector.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.labels() == ["b[0]", "w[0]", "w[1]"]
        ```

        Returns:
            The `label` of each position, in order.
        """
        fields = self._layout.fields()
        return [_label(path, at) for path, field, _ in fields for at in np.ndindex(field.shape)]

    def label(self, position: int) -> str:
        """Name one position in the vector.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.label(2) == p.label(-1) == "w[1]"
        ```

        Args:
            position: A Python or NumPy integer. A negative one counts from the end.

        Returns:
            The path of the field and the index in it, such as `"layers[0].weight[1, 2]"`.

        Raises:
            IndexError: If `position` is out of range, or is not such an integer.
        """
        size = self._layout.size
        if not is_integer(position) or not -size <= position < size:
            raise IndexError(f"The position {position!r} is not in a vector of length {size}.")
        position %= size
        path, field, start = next(f for f in self._layout.fields() if position < f[2] + f[1].size)
        return _label(path, np.unravel_index(position - start, field.shape))

    def position(self, label: Any) -> int | slice:
        """Find a name in the vector: the inverse of `label`.

        ```python
        p = jaxsafe.flatten({"b": jnp.zeros(1), "w": jnp.ones(2)})
        assert p.position("w[1]") == 2 and p.position("w") == slice(1, 3)
        ```

        Args:
            label: The label of an element, or a name as for `p[name]`.

        Returns:
            An index into `.data` for an element or a scalar; a slice for an array or a container.

        Raises:
            KeyError: If there is no such name.
            IndexError: If the field has no such element.
        """
        element = isinstance(label, str) and re.fullmatch(r"(.*)\[(\d+(?:, *\d+)*)\]", label)
        at: tuple[int, ...] = ()
        try:
            layout, first = self._layout.find(label)
        except KeyError:  # not a name, but perhaps the name of an array followed by an index
            if not element or self._layout.find(element[1])[0].children:
                raise
            layout, first = self._layout.find(element[1])
            at = tuple(map(int, element[2].split(",")))
        start, field = self._layout.offsets[first], _only_field(layout)
        if not at and (field is None or field.shape):
            return slice(start, start + layout.size)
        if field is None or len(at) != len(field.shape) or any(map(operator.ge, at, field.shape)):
            raise IndexError(f"{label!r} is not an element of {layout.leaves[0]}.")
        return start + sum(i * math.prod(field.shape[n + 1 :]) for n, i in enumerate(at))

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__ = _arithmetic(operator.pow)

    def __neg__(self) -> "FlatParams":
        return FlatParams(-self.data, self._layout)

    def __abs__(self) -> "FlatParams":
        return FlatParams(abs(self.data), self._layout)

    def __repr__(self) -> str:
        layout = self._layout
        rows = [
            (f"{start}:{start + leaf.size}" if isinstance(leaf, Field) else "", spell(path), leaf)
            for path, leaf, start in zip(layout.paths, layout.leaves, layout.offsets)
        ]
        spans, names = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))  # type: ignore[arg-type]
        lines = (f"\n  {span:>{spans}}  {name:<{names}}  {leaf}" for span, name, leaf in rows)
        return f"FlatParams({describe(self.data)}){''.join(lines)}"


def _label(path: tuple[Any, ...], at: tuple[Any, ...]) -> str:
    return spell(path) + (f"[{', '.join(str(int(i)) for i in at)}]" if at else "")


def _only_field(layout: Layout) -> Field | None:
    """The `Field` of a layout that is a single floating leaf, and otherwise `None`."""
    leaf = layout.leaves[0] if layout.leaves and not layout.children else None
    return leaf if isinstance(leaf, Field) else None


class _At:
    """The `p.at[name]` of an update. `FlatParams.at` documents it."""

    def __init__(self, params: FlatParams, name: Any = ()):
        self._params, self._name = params, name

    def __getitem__(self, name: Any) -> "_At":
        return _At(self._params, name)

    def set(self, value: Any) -> FlatParams:
        """A copy of the parameters, with this part replaced by `value`."""
        return self._apply(value, adds=False)

    def add(self, value: Any) -> FlatParams:
        """A copy of the parameters, with `value` added to this part."""
        return self._apply(value, adds=True)

    def _apply(self, value: Any, adds: bool) -> FlatParams:
        whole, data = self._params._layout, self._params.data
        layout, first = whole.find(self._name)
        if not any(isinstance(leaf, Field) for leaf in layout.leaves):
            raise TypeError(f"{self._name!r} is not in the vector. Change it in p.unflatten().")
        field = _only_field(layout)
        if not is_array_like(value) and field is None:
            value = flatten(value)
            _require_same_layout(layout, value._layout)
            value = value.data
        value = on_device(value if is_array_like(value) else np.asarray(value))
        field = field or Field((layout.size,), None)
        shape = data.shape[:-1] + field.shape
        if value.ndim and value.shape not in (shape, field.shape):
            raise ValueError(f"{self._name!r} has shape {shape}, but got a value of {value.shape}.")
        dtype = field.dtype or data.dtype
        if jnp.promote_types(value.dtype, dtype) != dtype and not value.weak_type:
            raise TypeError(f"{self._name!r} holds {dtype}, but got {value.dtype}. Cast it first.")
        with making_constants():
            return FlatParams(_update(data, whole.offsets[first], value, field, adds), whole)


def flatten(tree: PyTree) -> FlatParams:
    """Put the floating leaves of any pytree into one vector that keeps their names.

    ```python
    p = jaxsafe.flatten({"weight": jnp.ones((4, 2)), "bias": jnp.zeros(4), "steps": 3})
    assert p.data.shape == (12,)
    assert p.weight.shape == (4, 2) and p.steps == 3
    ```

    Args:
        tree: Any pytree. Its floating and complex arrays go into the vector, as do Python floats
            outside Equinox modules. The other leaves stay in the static layout.

    Returns:
        A `FlatParams`, whose vector is in the order of `ravel_pytree`; `tree` itself if it is one.

    Raises:
        TypeError: If real and complex leaves are mixed, or float64 is mixed with another dtype
            without `jax_enable_x64`.
    """
    if isinstance(tree, FlatParams):
        return tree
    return FlatParams(*ravel(tree))
