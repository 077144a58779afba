"""Where the host waits for the device in a compiled program, or the device for the host.

XLA's GPU runtime blocks to read the predicate of a `while` with no known trip count, and of a
conditional, unless it has put them in a CUDA graph. A callback blocks to fetch its operands.
"""

import dataclasses
from collections.abc import Iterator

from .._internals import names
from .._internals.hlo import Instruction
from ..checker.rule import Fault
from ..checker.rules import device_wait, host_callback, host_compute
from .dataflow import Dataflow, results
from .lines import Lines

_SEE_CHECK = "jaxsafe.check says what to write instead."
_OFFLOADING = "None is needed if the memory that it saves is worth the transfers."
_WAITS = {
    "while": Fault(
        rule=device_wait.RULE,
        message="the host waits at each step of a `while`",
        hint=device_wait.HINTS["while"],
        runs="per loop step",
    ),
    "conditional": Fault(
        rule=device_wait.RULE,
        message="the host waits for the predicate of a `cond`",
        hint=device_wait.HINTS["cond"],
    ),
    "callback": Fault(
        rule=host_callback.RULE, message="the host waits to call Python", hint=_SEE_CHECK
    ),
    "lapack": Fault(
        rule=host_compute.RULE, message="the device waits for the host's LAPACK", hint=_SEE_CHECK
    ),
    "offloaded work": Fault(
        rule=host_compute.RULE,
        message="the device waits for work that is offloaded to the host",
        hint=_OFFLOADING,
        severity="note",
    ),
    "offloaded memory": Fault(
        rule=host_compute.RULE,
        message="an array is copied to or from the host's memory",
        hint=_OFFLOADING,
        severity="note",
    ),
}


def _kind(instruction: Instruction, flow: Dataflow, in_graphs: set[str]) -> str | None:
    if instruction.is_callback:
        return "callback"
    if instruction.runs_on_host and not instruction.opcode.endswith("-done"):
        return "offloaded work"
    if names.HOST_LAPACK in instruction.target:
        return "lapack"
    if instruction.is_kernel:
        values = (*flow.operands(instruction), *results(instruction))
        is_on_host = any(value.array and value.array.is_on_host for value in values)
        return "offloaded memory" if is_on_host else None
    decides = instruction.opcode in ("while", "conditional") and instruction.trip_count is None
    return instruction.opcode if decides and instruction.name not in in_graphs else None


def waits(flow: Dataflow, lines: Lines, in_graphs: set[str]) -> Iterator[Fault]:
    for instruction, _ in flow.module.walk():
        if kind := _kind(instruction, flow, in_graphs):
            yield lines.at(instruction, dataclasses.replace(_WAITS[kind], kind=kind))
