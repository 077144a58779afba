"""Notice a NumPy array that is uploaded, unchanged, call after call."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ..._internals.events import Launch
from ..._internals.stacks import CallPath, Stack
from ..._program.locate import user_frame
from ...checker.allow import allowed_here
from ...checker.rule import Fault
from ...checker.rules import host_upload
from ...checker.thresholds import Thresholds
from ..weak import Identity

_SMALLEST_BYTES = 4096
_SAMPLES = 32
_ARRAYS_KEPT = 4096
# After this many calls without a NumPy argument, only one call in this many is searched for one.
_SEARCH_EVERY = 16


@dataclasses.dataclass(slots=True)
class _Array:
    shape: tuple[int, ...]
    nbytes: int
    sample: bytes
    """Some of its elements. A staging buffer is the same array with new contents."""
    iteration: int
    uploads: int = 1


@dataclasses.dataclass
class _Line:
    stack: Stack
    allowed: frozenset[str]
    arrays: dict[Hashable, _Array] = dataclasses.field(default_factory=dict)
    repeated: list[_Array] = dataclasses.field(default_factory=list)
    """The largest set of arrays that it was uploading again at one time."""


def _memory_of(array: np.ndarray) -> Hashable:
    """Equal for views of the same elements, and never for memory that was freed and used again."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return Identity(owner), array.__array_interface__["data"][0], array.shape


class Uploads:
    def __init__(self, thresholds: Thresholds):
        self._least_bytes, self._least_calls = thresholds.upload_bytes, thresholds.repeated_calls
        self._lines: dict[Hashable, _Line] = {}
        self._calls_without: collections.Counter[Hashable] = collections.Counter()

    def step(self, launch: Launch, site: Hashable, path: CallPath, iteration: int) -> None:
        calls = self._calls_without[site]
        is_searched = calls < _SEARCH_EVERY or calls % _SEARCH_EVERY == 0
        given = launch.args, launch.kwargs
        is_found = is_searched and self.see(jax.tree.leaves(given), path, iteration)
        self._calls_without[site] = 0 if is_found else calls + 1

    def see(self, values: Iterable[Any], path: CallPath, iteration: int) -> bool:
        """Returns whether there is a NumPy array among `values` that is worth following."""
        arrays = [np.asarray(v) for v in values if issubclass(type(v), np.ndarray)]
        arrays = [array for array in arrays if array.nbytes >= _SMALLEST_BYTES]
        if not arrays or (user := user_frame(path.stack)) is None:
            return False
        allowed = allowed_here(path)
        line = self._lines.setdefault((user.file, user.line, allowed), _Line(path.stack, allowed))
        has_new_repeat = False
        for memory, array in {_memory_of(array): array for array in arrays}.items():
            sample = array.flat[:: max(array.size // _SAMPLES, 1) | 1].tobytes()
            known = line.arrays.get(memory)
            # A batch that comes back in the next epoch is a data set's, which may not fit.
            if known and known.sample == sample and iteration - known.iteration <= 1:
                known.uploads, known.iteration = known.uploads + 1, iteration
            else:
                known = line.arrays[memory] = _Array(array.shape, array.nbytes, sample, iteration)
            has_new_repeat |= known.uploads == self._least_calls
        if has_new_repeat:
            current = (a for a in line.arrays.values() if iteration - a.iteration <= 1)
            repeated = [array for array in current if array.uploads >= self._least_calls]
            line.repeated = max(line.repeated, repeated, key=_bytes)
        if len(line.arrays) > _ARRAYS_KEPT:
            line.arrays = {memory: a for memory, a in line.arrays.items() if a.uploads > 1}
            line.arrays = dict(list(line.arrays.items())[-_ARRAYS_KEPT // 2 :])
        return True

    def faults(self) -> Iterator[Fault]:
        for line in list(self._lines.values()):
            if (nbytes := _bytes(line.repeated)) >= self._least_bytes:
                calls = min(array.uploads for array in line.repeated)
                shapes = [array.shape for array in line.repeated]
                fault = host_upload.fault(shapes, nbytes, calls, line.stack)
                yield dataclasses.replace(fault, allowed=line.allowed)


def _bytes(arrays: list[_Array]) -> int:
    return sum(array.nbytes for array in arrays)
