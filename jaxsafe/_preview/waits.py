"""Where the host waits for the device in a compiled program.

XLA's GPU runtime blocks to read the predicate of a `while` with no known trip count, and of a
conditional, unless it has put them in a CUDA graph. A callback blocks to fetch its operands.
"""

import dataclasses
from collections.abc import Iterator

from .._internals.hlo import Instruction
from .._internals.stacks import Frame, stack_of
from .._program.locate import Place
from ..checker.collector import Collector
from ..checker.options import Options
from ..checker.rule import Fault
from ..checker.rules import device_wait, host_callback
from ..report import Finding
from ..report.finding import identity
from .compiler import Compiled

_WAITS = {
    "while": (device_wait.RULE, "at each step of a `while`", device_wait.HINTS["while"]),
    "conditional": (device_wait.RULE, "for the predicate of a `cond`", device_wait.HINTS["cond"]),
    "callback": (host_callback.RULE, "to call Python", "jaxsafe.check says what to write instead."),
}


def _kind(instruction: Instruction, in_graphs: set[str]) -> str | None:
    if instruction.is_callback:
        return "callback"
    decides = instruction.opcode in ("while", "conditional") and instruction.trip_count is None
    return instruction.opcode if decides and instruction.name not in in_graphs else None


def _faults(compiled: Compiled) -> Iterator[Fault]:
    for instruction, around in compiled.module.walk():
        if (kind := _kind(instruction, compiled.in_graphs)) is None:
            continue
        # What XLA makes for itself has no stack, but the loop around it may.
        printed = (f for i in (instruction, *around[::-1]) for f in compiled.module.stack(i))
        holders = {outer.opcode for outer in around}
        runs = "only in one branch" if "conditional" in holders else "once"
        rule, what, hint = _WAITS[kind]
        yield Fault(
            rule=rule,
            message=f"the host waits {what}",
            hint=hint,
            stack=stack_of(Frame.from_text(*frame) for frame in printed),
            kind=kind,
            runs="per loop step" if "while" in {kind, *holders} else runs,
        )


def waits(
    compiled: Compiled, fallback: Place, forward: tuple[Finding, ...] | None
) -> list[Finding]:
    """One finding per kind and line. Give a gradient's `forward` waits, to tell its own apart."""
    # Waits are a measurement and fail nothing, so no exemption takes one off the list.
    collector = Collector(Options.validated("cuda", (), None), fallback, may_suppress=False)
    for fault in _faults(compiled):
        collector.add(fault, "forward")
    if forward is None:
        return list(collector.findings())
    known = set(map(identity, forward))
    return [
        finding if identity(finding) in known else dataclasses.replace(finding, phase="backward")
        for finding in collector.findings()
    ]
