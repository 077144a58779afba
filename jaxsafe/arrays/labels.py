"""From labels to a `OneHot`, and back."""

import numbers
import reprlib
from collections.abc import Hashable, Iterable, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .basics import describe, is_array_like, is_integer, making_constants, on_device
from .one_hot import OneHot, check_range
from .sharding import axes_of, partitioned, split_over

_UNSET: Any = object()  # not None, which is a valid label
Table = dict[Hashable, int]


def _table(labels: Any) -> Table:
    """Map each label to its class index."""
    if isinstance(labels, jax.core.Tracer | Set) or not isinstance(labels, Iterable):
        raise TypeError(
            f"labels must be a class count or an ordered sequence on the host, but got "
            f"{describe(labels)}. Pass an int, a list, a string or a range."
        )
    if isinstance(labels, jax.Array | np.ndarray):
        labels = jax.device_get(labels).tolist()
    table: Table = {}
    for position, label in enumerate(labels):
        if table.setdefault(label, position) != position:
            raise ValueError(f"The label {label!r} is given twice. Each class needs its own.")
    if not table:
        raise ValueError("labels is empty. Give at least one.")
    return table


def _encode_on_host(values: Any, table: Table, default: int | None) -> np.ndarray:
    """The class index of each value. A value that is not itself a label is taken as a sequence.

    A string is split only if every label is one character, and a tuple only if no label is a tuple.
    """
    are_characters = all(isinstance(label, str) and len(label) == 1 for label in table)

    def encode(value: Any) -> Any:
        try:
            return table[value]
        except (KeyError, TypeError):
            pass
        if isinstance(value, np.ndarray) and value.dtype != object:
            distinct, inverse = np.unique(value, return_inverse=True)
            return np.array([look_up(v) for v in distinct.tolist()], int)[inverse].reshape(
                value.shape
            )
        if isinstance(value, np.ndarray):
            return np.vectorize(look_up, otypes=[int])(value)
        is_word = are_characters and isinstance(value, str) and len(value) != 1
        is_label_like = isinstance(value, tuple) and any(isinstance(k, tuple) for k in table)
        is_nested = isinstance(value, Iterable) and not isinstance(value, str | bytes | Set)
        if is_word or (is_nested and not is_label_like):
            return [encode(item) for item in value]
        return look_up(value)

    def look_up(label: Any) -> int:
        position = table.get(label, default)
        if position is None:
            raise ValueError(
                f"The value {label!r} is not among the labels {reprlib.repr(list(table))}. "
                "Add it to them, or pass default= to catch unknown values."
            )
        return position

    nested = encode(values)
    try:
        return np.array(nested, int)
    except ValueError:
        raise ValueError(
            f"The rows of {reprlib.repr(values)} differ in length. Pad them, and pass padding=."
        ) from None


@jax.jit
def _search(values: Array, labels: Array, positions: Array, otherwise: Array) -> Int[Array, "..."]:
    """Binary search in the sorted `labels`: a value's entry in `positions`, or else `otherwise`."""

    def search(values: Array, labels: Array, positions: Array, otherwise: Array) -> Array:
        nearest = jnp.searchsorted(labels, values, method="scan_unrolled").clip(max=len(labels) - 1)
        return jnp.where(labels[nearest] == values, positions[nearest], otherwise)

    return partitioned(search, split_over(axes_of(values)), values, labels, positions, otherwise)


def _encode_on_device(values: Array, table: Table, otherwise: int) -> Int[Array, "..."]:
    """The class index of each value, or `otherwise` for a value that is not a label."""
    if text := [label for label in table if not isinstance(label, numbers.Real | np.bool_)]:
        raise TypeError(
            f"Values on the device need numeric labels, but one is {text[0]!r}. "
            "Encode them on the host, or pass a class count."
        )
    if values.dtype == bool:
        values = values.astype(jnp.int32)
    usable: dict[Any, int] = table
    if jnp.issubdtype(values.dtype, jnp.integer):
        # Drop the labels that this dtype cannot hold: a cast would make them match other values.
        limits = jnp.iinfo(values.dtype)
        usable = {k: v for k, v in usable.items() if limits.min <= k <= limits.max and k == int(k)}
    labels = np.array(list(usable) or [0], values.dtype)
    if len(np.unique(labels)) < len(labels):
        raise ValueError(
            f"The labels {reprlib.repr(list(table))} are not all distinct in {values.dtype}. "
            "Give the values a wider dtype."
        )
    order = np.argsort(labels)
    positions = np.array(list(usable.values()) or [otherwise], np.int32)
    with making_constants():
        return _search(values, labels[order], positions[order], np.int32(otherwise))


def _of_indices(values: Any, classes: int, default: Any, padding: Any) -> OneHot:
    """`onehot` for a class count, where the values are already class indices."""
    padding = None if padding is _UNSET else padding
    if default is not _UNSET:
        if not is_integer(default) or not (0 <= default < classes or default == padding):
            raise ValueError(f"default={default!r} is not one of the classes 0 to {classes - 1}.")
        if isinstance(values, jax.Array):
            values = OneHot(values, classes, padding=padding).indices
        ids = values if isinstance(values, jax.Array) else np.asarray(values)
        with making_constants():
            is_known = ((ids >= 0) & (ids < classes)) | (padding is not None and ids == padding)
            where = jnp.where if isinstance(ids, jax.Array) else np.where
            values = where(is_known, ids, np.int32(default))
    return OneHot(values, classes, padding=padding)


def onehot(
    values: Any, labels: int | Iterable[Hashable], *, default: Any = _UNSET, padding: Any = _UNSET
) -> OneHot:
    """Encode `values`, adding a class axis last. Only the indices are stored.

    ```python
    y = jaxsafe.onehot("abracadabra", "abcde", default="e")
    assert y.shape == (11, 5)
    assert y.sum(0).tolist() == [5, 2, 1, 1, 2]
    ```

    Args:
        values: A label, nested lists of them, a NumPy or JAX array, or a string of characters.
        labels: The number of classes, or their labels in order.
        default: The label to use for unknown values. Without it they raise on the host, and give
            rows of NaN on the device.
        padding: The value that stands for a row of zeros. It need not be one of the labels.

    Returns:
        A `OneHot` of shape `(*shape of values, number of classes)`.

    Raises:
        TypeError: If `labels` is a set, is traced or is not iterable; if it is a count and the
            values are not integers; or if the values are on the device and a label is not a number.
        ValueError: If there is no class, a label is repeated, `default` is not a label, a value on
            the host is unknown and there is no `default`, or the rows differ in length.
    """
    if isinstance(labels, numbers.Integral):
        return _of_indices(values, labels, default, padding)  # type: ignore[arg-type]
    table = _table(labels)
    classes = len(table)
    padding_id = None if padding is _UNSET else table.setdefault(padding, -1)
    if default is not _UNSET and default not in table:
        raise ValueError(f"default={default!r} is not among the labels. Add it to them.")
    if isinstance(values, list) and any(isinstance(v, jax.Array) for v in values):
        with making_constants():
            values = jnp.asarray(values)
    if isinstance(values, jax.Array):
        ids: Any = _encode_on_device(values, table, table.get(default, classes))
    else:
        ids = _encode_on_host(values, table, table.get(default))
    return OneHot(ids, classes, padding=padding_id)


@jax.jit
def _decode_on_device(ids: Int[Array, "..."], labels: Array) -> Array:
    decode = lambda ids, labels: labels.at[ids].get(mode="fill", wrap_negative_indices=False)
    return partitioned(decode, split_over(axes_of(ids)), ids, labels)


def _fit_a_device_array(labels: list[Any]) -> bool:
    if all(isinstance(label, float | np.floating) for label in labels):
        return True
    return all(is_integer(label) and abs(label) < 2**31 for label in labels)


def onecold(scores: OneHot | Any, labels: int | Iterable[Hashable] | None = None) -> Any:
    """The inverse of `onehot`: the label of each row, or of its highest score.

    ```python
    scores = jnp.array([[0.1, 0.9], [0.7, 0.3]])
    assert jaxsafe.onecold(scores, ["no", "yes"]).tolist() == ["yes", "no"]
    ```

    Args:
        scores: A `OneHot`, or an array whose last axis is the classes.
        labels: The labels in order; without them, the indices are returned.

    Returns:
        A JAX array for indices and numeric labels, in which a row with no class is NaN or the
            lowest integer. For other labels a NumPy array, or one label; padding is then `None`.

    Raises:
        TypeError: If `labels` is a set, is traced or is not iterable; or if the scores are traced
            and the labels are not all floats or all 32-bit integers.
        ValueError: If the scores have no axis, there is not one distinct label per class, or an
            invalid row is decoded to labels on the host.
    """
    padding = None
    if isinstance(scores, OneHot):
        ids, classes, padding = scores.indices, scores.num_classes, scores.padding
    else:
        with making_constants():
            scores = on_device(scores) if is_array_like(scores) else jnp.asarray(scores)
        if scores.ndim == 0:
            raise ValueError(
                f"onecold expected scores with a class axis, but got {describe(scores)}."
            )
        ids, classes = scores.argmax(-1), scores.shape[-1]
    if labels is None:
        return ids
    names = None if isinstance(labels, numbers.Integral) else list(_table(labels))
    if (given := labels if names is None else len(names)) != classes:
        raise ValueError(f"onecold expected {classes} labels, one per class, but got {given}.")
    if names is None:
        return ids
    if _fit_a_device_array(names):
        with making_constants():
            return _decode_on_device(ids, np.array(names))
    if isinstance(ids, jax.core.Tracer):
        raise TypeError(
            f"Labels such as {names[0]!r} cannot be held on the device. "
            "Return onecold(scores) from the compiled function, and look the labels up outside."
        )
    positions = jax.device_get(ids)
    check_range(positions, classes, padding)
    is_class = (positions >= 0) & (positions < classes)
    if is_class.all() and all(isinstance(name, str) for name in names):
        return np.array(names)[positions] if positions.ndim else names[positions]
    return np.fromiter([*names, None], object)[np.where(is_class, positions, classes)[()]]
