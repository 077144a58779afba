"""A preview as text."""

from collections.abc import Sequence

from .preview import Collective, PassPreview, PeakBytes, Preview
from .text import printable, short_path
from .units import counted, size

_PEAK_SHOWN, _OTHERS_SHOWN = 5, 3


def _peak_row(entry: PeakBytes) -> str:
    what = f"{short_path(entry.file)}:{entry.line}"
    if entry.kind in ("argument", "padding"):
        what = f"argument {entry.name}" if entry.kind == "argument" else entry.name
    remark = ", saved for the gradient" if entry.saved else ", a result" * (entry.kind == "result")
    return f"{size(entry.bytes):>10}  {what}{remark}"


def _collective_row(one: Collective) -> str:
    runs = f"{one.count:,} times" if one.count > 1 else one.frequency
    return f"{size(one.bytes):>10}  {short_path(one.file)}:{one.line}, {one.kind}, {runs}"


def _labelled(label: str, rows: Sequence[str]) -> list[str]:
    return [f"  {'' if i else label:<8} {row}" for i, row in enumerate(rows)]


def _pass(name: str, one: PassPreview) -> list[str]:
    peak = list(map(_peak_row, one.peak[:_PEAK_SHOWN]))
    if rest := one.peak[_PEAK_SHOWN:]:
        peak.append(f"{size(sum(e.bytes for e in rest)):>10}  {counted(len(rest), 'other')}")
    busiest = [row for row in one.launches_by_line[:_OTHERS_SHOWN] if row.launches > 1]
    launches = [f"{row.launches:>10,}  {short_path(row.file)}:{row.line}" for row in busiest]
    exchanges = list(map(_collective_row, one.collectives[:_OTHERS_SHOWN]))
    if exchanges:
        moved = size(sum(c.bytes * c.count for c in one.collectives))
        exchanges.insert(0, f"{moved} in {counted(len(one.collectives), 'collective')}")
    donated = f", after donating {size(one.donated_bytes)}" * bool(one.donated_bytes)
    waits = [f"{short_path(w.file)}:{w.line}: {w.message} ({w.frequency})" for w in one.waits]
    return [
        f"{name}:",
        f"  memory   {size(one.memory_bytes)}, of which temporaries are "
        f"{size(one.temporary_bytes)}{donated}: {'fits' if one.fits else 'DOES NOT FIT'}",
        *_labelled("peak", peak),
        *_labelled("kernels", [f"{one.kernels:,}, in {one.launches:,} launches", *launches]),
        *_labelled("traffic", exchanges),
        *(f"  stand-in {stand_in}" for stand_in in one.stand_ins),
        *([f"  wait     {wait}" for wait in waits] or ["  waits    none"]),
    ]


def show_figures(preview: Preview) -> str:
    cards = f"{preview.cards:,} x " * (preview.cards > 1)
    each = " each; all figures are for one" * (preview.cards > 1)
    lines = [
        f"{preview.subject}, compiled for {cards}{preview.gpu} ({size(preview.gpu_bytes)}{each})",
        *_pass("forward", preview.forward),
        *(_pass("gradient", preview.gradient) if preview.gradient else ["gradient: not taken"]),
        "These are the compiler's figures, with autotuning off. They are not timings.",
    ]
    return "\n".join(map(printable, lines))


def show_preview(preview: Preview) -> str:
    """The figures, after the findings that they do not list."""
    report, waits = preview.report, ("device-wait", "host-callback", "host-compute")
    findings = [str(finding) for finding in report.findings if finding.rule not in waits]
    notes = [f"note: {printable(note)}" for note in report.notes]
    return "\n\n".join([*findings, "\n".join([show_figures(preview), *notes])])
