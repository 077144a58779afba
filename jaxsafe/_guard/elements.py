"""Notice eager code that visits the elements of an array one by one."""

import dataclasses
import numbers
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .._internals.stacks import Stack
from ..checker.rule import Fault
from ..checker.rules import scalar_indexing
from ..checker.thresholds import Thresholds


def holds_numbers(array: Any) -> bool:
    return not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) and array.size > 1


def is_one_element(index: Any, result: Any, is_write: bool) -> bool:
    if not is_write:
        return result.size == 1
    parts = index if isinstance(index, tuple) else (index,)
    is_integer = lambda part: isinstance(part, int) or getattr(part, "shape", None) == ()
    return len(parts) == result.ndim and all(map(is_integer, parts))


@dataclasses.dataclass
class _Expression:
    places: set[Hashable] = dataclasses.field(default_factory=set)
    array: Callable[[], Any] = lambda: None
    visited: int = 0
    """How many elements it has been reported for."""


class Elements:
    """The indexing expressions that one guard has seen.

    Each method returns a fault if there is one, and the elements visited so far.
    """

    def __init__(self, thresholds: Thresholds):
        self._thresholds = thresholds
        self._expressions: dict[Hashable, _Expression] = {}

    def restart(self) -> None:
        self._expressions.clear()

    def _expression(self, stack: Stack) -> _Expression:
        return self._expressions.setdefault(frozenset(stack.frames), _Expression())

    def index(
        self, array: Any, index: Any, is_write: bool, stack: Stack
    ) -> tuple[Fault, int] | None:
        seen = self._expression(stack)
        if not seen.visited:
            parts = index if isinstance(index, tuple) else (index,)
            known = [p.start if isinstance(p, slice) else p for p in parts if p is not ...]
            if all(part is None or isinstance(part, numbers.Integral) for part in known):
                seen.places.add(tuple(known))
            else:
                # An index on the device cannot be read, so it counts while the array is the same.
                if not is_write and seen.array() is not array:
                    seen.places.clear()
                seen.places.add(len(seen.places))
            seen.array = weakref.ref(array)
        name, least = "scatter" if is_write else "slice", self._thresholds.scalar_elements
        return self._counted(seen, least, name, array.shape, stack)

    def iterate(self, shape: tuple[int, ...], i: int, stack: Stack) -> tuple[Fault, int] | None:
        seen, limits = self._expression(stack), self._thresholds
        if not seen.visited:
            seen.places.add(i)
        is_unpacking = scalar_indexing.is_unpacking(stack)
        least = max(limits.scalar_elements, limits.unrolled_steps if is_unpacking else 0)
        return self._counted(seen, least, "slice", shape, stack)

    def _counted(
        self, seen: _Expression, least: int, name: str, shape: tuple[int, ...], stack: Stack
    ) -> tuple[Fault, int] | None:
        if len(seen.places) < least:
            return None
        count = 1 if seen.visited else len(seen.places)
        seen.visited += count
        return scalar_indexing.fault(name, shape, count, stack=stack), seen.visited
