"""Turn one compiled pass into its figures and its faults."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._internals.gpu_lowering import memory_pool
from .._program.locate import Place
from ..checker.collector import Collector
from ..checker.options import Options
from ..checker.rule import Fault
from ..checker.rules import device_memory
from ..report import Finding
from ..report.finding import identity
from ..report.preview import PassPreview
from ..report.text import short_path
from .cards import Card
from .collectives import Batch, collectives, gathered_batches
from .compiler import Compiled
from .dataflow import Dataflow
from .launches import launches_by_line, serial_operations
from .lines import Lines
from .peak import Peak, peak_of
from .waits import waits


class Call(NamedTuple):
    """What the passes of one preview share."""

    card: Card
    options: Options
    fallback: Place
    names: Sequence[str]
    batch: Batch


def _listed(faults: list[Fault], call: Call, forward: PassPreview | None) -> tuple[Finding, ...]:
    """One finding per kind and line. They are a measurement, so no exemption removes one."""
    collector = Collector(Options(), call.fallback, may_suppress=False)
    for fault in faults:
        collector.add(fault, "forward")
    known = set(map(identity, forward.waits if forward else collector.findings()))
    return tuple(
        finding if identity(finding) in known else dataclasses.replace(finding, phase="backward")
        for finding in collector.findings()
    )


def _memory_faults(needed: int, peak: Peak, lines: Lines, card: Card) -> Iterator[Fault]:
    pool = memory_pool()
    if needed > card.memory_bytes:
        arguments = [entry for entry in peak.entries if entry.kind == "argument"]
        share = sum(entry.bytes for entry in arguments)
        largest = max(peak.authors, key=lambda entry: entry.bytes, default=None)
        if largest is None or (share > card.memory_bytes * pool.share and share > largest.bytes):
            yield device_memory.too_large(needed, card.memory_bytes, arguments[0], share)
        else:
            fault = device_memory.too_large(needed, card.memory_bytes, largest, largest.bytes)
            located = lines.at(peak.authors[largest], fault)
            yield dataclasses.replace(located, is_transposed=False, runs="once")
    elif needed > pool.share * card.memory_bytes:
        yield device_memory.beyond_pool(needed, card.memory_bytes, *pool)


def _stand_ins(compiled: Compiled, lines: Lines) -> tuple[str, ...]:
    numbered = ((call, call.stand_in) for call, _ in compiled.module.walk())
    said = {lines.place(call)[:2]: compiled.stand_ins[n] for call, n in numbered if n is not None}
    return tuple(f"{short_path(file)}:{line}: {why}" for (file, line), why in said.items())


def read_pass(
    compiled: Compiled, cards: int, call: Call, forward: PassPreview | None
) -> tuple[PassPreview, list[Fault]]:
    """Give a gradient its `forward` pass, to tell its own waits apart."""
    module, sizes, limits = compiled.module, compiled.sizes, call.options.thresholds
    flow = Dataflow(module)
    lines = Lines(flow, call.fallback)
    needed = sizes["argument"] + sizes["output"] + sizes["temp"] - sizes["alias"]
    peak = peak_of(compiled.allocations, needed, flow, lines, call.names)
    waiting = list(waits(flow, lines, compiled.in_graphs))
    figures = PassPreview(
        argument_bytes=sizes["argument"],
        output_bytes=sizes["output"],
        temporary_bytes=sizes["temp"],
        donated_bytes=sizes["alias"],
        fits=needed <= call.card.memory_bytes,
        kernels=sum(instruction.is_kernel for instruction, _ in module.walk()),
        launches=module.launches(),
        waits=_listed(waiting, call, forward),
        peak=peak.entries,
        timeline=peak.timeline,
        collectives=collectives(flow, lines),
        launches_by_line=launches_by_line(module, lines),
        stand_ins=_stand_ins(compiled, lines),
    )
    return figures, [
        *_memory_faults(needed, peak, lines, call.card),
        *gathered_batches(flow, lines, call.batch, cards, limits.gathered_bytes, needed),
        *serial_operations(module, lines, limits.serial_steps),
        *waiting,
    ]
