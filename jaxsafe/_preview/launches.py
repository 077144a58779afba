"""Which lines launch a compiled program's kernels."""

import collections
from collections.abc import Iterator

from .._internals.hlo import Module
from ..checker.rule import Fault
from ..checker.rules import serial_op
from ..report.preview import LineLaunches
from .lines import Lines


def launches_by_line(module: Module, lines: Lines) -> tuple[LineLaunches, ...]:
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for kernel, launches in module.launched().items():
        counts[lines.place(kernel)[:2]] += launches
    return tuple(LineLaunches(*place, count) for place, count in counts.most_common() if count)


def serial_operations(module: Module, lines: Lines, fewest_steps: int) -> Iterator[Fault]:
    """The long loops that XLA made. One of JAX's own is named `while`, and is not among them."""
    for loop, _ in module.walk():
        operation = loop.path.rpartition("/")[2]
        if (steps := loop.trip_count or 0) >= fewest_steps and operation not in ("while", ""):
            launches = steps * module.launches(loop.callees[-1])
            yield lines.at(loop, serial_op.fault(operation, steps, launches))
