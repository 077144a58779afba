"""Count the calls that copy a large argument, which was not donated, to change a little of it."""

import dataclasses
from collections.abc import Hashable, Iterator

import jax

from ..._internals.events import Launch
from ..._internals.stacks import Stack
from ...checker.allow import allowed_here
from ...checker.rule import Fault
from ...checker.rules import buffer_copy
from ...checker.rules.buffer_copy import SmallUpdate
from ...checker.thresholds import Thresholds
from ..weak import Identity


@dataclasses.dataclass
class _Site:
    updates: list[SmallUpdate]
    stack: Stack
    is_eager: bool
    allowed: frozenset[str]
    buffers: frozenset[Identity] = frozenset()
    calls: int = 0


class Copies:
    def __init__(self, thresholds: Thresholds):
        self._least_bytes, self._least_calls = thresholds.copy_bytes, thresholds.repeated_calls
        self._sites: dict[Hashable, _Site] = {}

    def see(self, launch: Launch, updates: list[SmallUpdate], live: Stack, is_eager: bool) -> None:
        if sum(update.nbytes for update in updates) < self._least_bytes:
            return
        shapes = {update.shape for update in updates}
        leaves = jax.tree.leaves((launch.args, launch.kwargs))
        arrays = [a for a in leaves if issubclass(type(a), jax.Array) and a.shape in shapes]
        # A donated array has been deleted by now.
        kept = [array for array in arrays if not array.is_deleted()]
        if len(arrays) - len(kept) >= len(updates) or not kept:
            return
        stack, allowed = updates[0].stack.called_from(live), allowed_here()
        site = self._sites.setdefault(
            (stack.frames, allowed), _Site(updates, stack, is_eager, allowed)
        )
        # If the same arrays come again, the caller still needs them, and cannot donate them.
        buffers = frozenset(map(Identity, kept))
        site.calls += buffers != site.buffers
        site.buffers = buffers

    def faults(self) -> Iterator[Fault]:
        for site in list(self._sites.values()):
            if site.calls >= self._least_calls:
                fault = buffer_copy.fault(site.updates, site.calls, site.stack, site.is_eager)
                yield dataclasses.replace(fault, allowed=site.allowed)
