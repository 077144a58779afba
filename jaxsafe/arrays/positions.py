"""Between a position in a flat vector and its label, such as `layers[0].weight[1, 2]`."""

import math
import operator
import re
from typing import Any

import jax
import numpy as np

from .basics import is_integer
from .layout import Layout, Path, spell


def _label(path: Path, at: tuple[Any, ...]) -> str:
    return spell(path) + (f"[{', '.join(str(int(i)) for i in at)}]" if at else "")


def all_labels(layout: Layout) -> list[str]:
    return [
        _label(path, at) for path, field, _ in layout.fields() for at in np.ndindex(field.shape)
    ]


def label_at(layout: Layout, position: Any) -> str:
    if isinstance(position, jax.Array | np.ndarray) and not position.ndim:
        position = jax.device_get(position)[()]
    if not is_integer(position) or not -layout.size <= position < layout.size:
        raise IndexError(f"The position {position!r} is not in a vector of length {layout.size}.")
    position = int(position) % layout.size
    path, field, start = next(f for f in layout.fields() if position < f[2] + f[1].size)
    return _label(path, np.unravel_index(position - start, field.shape))


def position_of(whole: Layout, label: Any) -> int | slice:
    element = isinstance(label, str) and re.fullmatch(r"(.*)\[(\d+(?:, *\d+)*)\]", label)
    at: tuple[int, ...] = ()
    try:
        layout, first = whole.find(label)
    except KeyError:  # not a name, but perhaps the name of an array followed by an index
        if not element:
            raise
        layout, first = whole.find(element[1])
        if layout.children and not layout.only_field:
            raise
        at = tuple(map(int, element[2].split(",")))
    start, field = whole.offsets[first], layout.only_field
    if not at and (field is None or field.shape or layout.children):
        return slice(start, start + layout.size)
    if field is None or len(at) != len(field.shape) or any(map(operator.ge, at, field.shape)):
        raise IndexError(f"{label!r} is not an element of {layout.leaves[0]}.")
    return start + sum(i * math.prod(field.shape[n + 1 :]) for n, i in enumerate(at))
