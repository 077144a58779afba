"""Stop a trace that would take minutes to reach a verdict that is already clear."""

import collections
import dataclasses
import math
from collections.abc import Hashable

import jax

from .._internals import names, tracing
from .._internals.stacks import read_stack
from .._program.elements import READS, WRITES, element_access
from .._program.ir import shape_of
from .collector import Collector
from .rule import Fault
from .rules import scalar_indexing, unchecked


class LimitReached(BaseException):
    """Not an `Exception`, so that it passes through the handlers of the code being traced."""

    def __init__(self, fault: Fault):
        self.fault = fault


class Limits:
    """An observer of one trace, which counts its equations and the elements that it indexes."""

    def __init__(self, collector: Collector, max_equations: int):
        thresholds = collector.options.thresholds
        self._collector, self._max_equations = collector, max_equations
        self._max_elements = max(thresholds.max_elements, thresholds.scalar_elements)
        self._visited: dict[Hashable, set[Hashable]] = collections.defaultdict(set)

    def __call__(self, binding: tracing.Binding) -> None:
        name = binding.name
        if name in READS or name in WRITES:
            self._count_elements(binding)
        results = 1
        if name == "unstack":
            results = jax.typeof(binding.operands[0]).shape[binding.params["axis"]]
        elif name == "split":
            results = len(binding.params["sizes"])
        if binding.equations_so_far + results > self._max_equations:
            stack = read_stack([tracing.recorded_traceback()])
            raise LimitReached(unchecked.too_long(self._max_equations, stack))

    def _count_elements(self, binding: tracing.Binding) -> None:
        if math.prod(shape_of(jax.typeof(binding.operands[0]))) < self._max_elements:
            return
        name, params = binding.name, binding.params
        traceback, name_stack = tracing.written_at()
        avals = [jax.typeof(operand) for operand in binding.operands]
        vmaps = tracing.transforms(name_stack).count(names.VMAP)
        access = element_access(name, avals, params, vmaps)
        if traceback is None or access is None:
            return
        stack = read_stack([traceback])
        if not stack.is_indexing:
            return
        visited = self._visited[traceback]
        visited.add(params.get("start_indices", len(visited)))
        count = max(len(visited), access.elements)
        if count >= self._max_elements:
            fault = scalar_indexing.fault(name in WRITES, access.shape, count, stack=stack)
            limit = f"; tracing stopped at the limit of {self._max_elements:,} elements"
            scopes = tuple(tracing.scopes(name_stack))
            fault = dataclasses.replace(fault, message=fault.message + limit, scopes=scopes)
            if not self._collector.suppresses(fault):
                raise LimitReached(fault)
