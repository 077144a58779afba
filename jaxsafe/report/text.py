"""A report as a compiler would print it. Users' text is only ever appended, never parsed."""

import collections
import os
import re
import sys
import textwrap
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.text import Text

from .finding import SEVERITIES, Finding
from .units import counted, size

if TYPE_CHECKING:
    from .report import Report, Watched

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_SAVED_SHOWN = 5
_GUTTER = "bold blue"
_PHASES = {
    "forward": "forward",
    "backward": "backward (only the gradient has it)",
    "eager": "eager",
}
_ROLES = {"rule": "derivative rule", "call": "called from", "library": "inside", "also": "also at"}
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", " "))


def short_path(file: str) -> str:
    """A notebook's cell by its number; a file from its package, or from the working directory."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if cell := shell and getattr(shell.compile, "format_code_name", lambda _: None)(file):
        return " ".join(cell)
    if file.startswith(_PACKAGE + os.sep):
        return os.path.relpath(file, os.path.dirname(_PACKAGE))
    if match := re.search(r"(?:site|dist)-packages[/\\](.+)", file):
        return match[1]
    return file.removeprefix(os.getcwd() + os.sep)


def details(finding: Finding) -> list[tuple[str, str]]:
    """The labelled lines under a finding's source."""
    count = f"; count {finding.count:,}" if finding.count > 1 else ""
    runs = f"; runs {finding.frequency}"
    if finding.phase == "eager":  # a profile's rate holds the count
        count, runs = (count, "") if finding.frequency == "once" else ("", f"; {finding.frequency}")
    lines = [("phase", f"{_PHASES[finding.phase]}{runs}{count}")]
    for place in finding.related:
        where = f"{short_path(place.file)}:{place.line} in {place.function}"
        lines.append((_ROLES[place.role], where))
    return [line for line in (*lines, ("why", finding.why), ("fix", finding.hint)) if line[1]]


def _labelled(margin: str, label: str, body: str, width: int | None) -> Text:
    head = f"{margin}= {label}: "
    body = printable(body)
    if width:
        body = textwrap.fill(
            body,
            max(width, 40),
            initial_indent=head,
            subsequent_indent=margin + "  ",
            break_long_words=False,
            break_on_hyphens=False,
        )[len(head) :]
    return Text.assemble((f"{margin}= ", _GUTTER), (f"{label}: ", "bold"), body)


def show_finding(finding: Finding, width: int | None = None) -> Text:
    colour = _COLOURS[finding.severity]
    margin = " " * (len(str(finding.line)) + 1)
    where = f"{short_path(finding.file)}:{finding.line}"
    if finding.function:
        where += f" in {finding.function}"
    lines = [
        Text.assemble(
            (f"{finding.severity}[{printable(finding.rule)}]", colour),
            (f": {printable(finding.message)}", "bold"),
        ),
        Text.assemble((f"{margin[1:]}--> ", _GUTTER), printable(where)),
    ]
    if finding.source:
        lines.append(Text.assemble((f"{finding.line} | ", _GUTTER), printable(finding.source)))
        if finding.columns:
            start, end = (cell_len(printable(finding.source[:i])) for i in finding.columns)
            marks = "^" * max(end - start, 1)
            lines.append(Text.assemble((f"{margin}| ", _GUTTER), " " * start, (marks, colour)))
    lines += [_labelled(margin, label, body, width) for label, body in details(finding)]
    return Text("\n").join(lines)


def _watched(watched: "Watched") -> str:
    return (
        f"watched: {counted(watched.programs, 'program')} in {counted(watched.steps, 'step')}, "
        f"{counted(watched.operations, 'eager operation')}, and "
        f"{counted(watched.compilations, 'compilation')} that took {watched.compile_seconds:.1f} s"
    )


def summary(report: "Report") -> Text:
    counts = {s: sum(f.severity == s for f in report.findings) for s in SEVERITIES}
    tally = ", ".join(counted(n, severity) for severity, n in counts.items() if n) or "no findings"
    verdict = ("ok", "bold green") if report.ok else ("not safe", _COLOURS["error"])
    subject = f" in {printable(report.subject)}" if report.subject else ""
    left_out = {"suppressed": report.suppressed, "in the baseline": report.baselined}
    if counts_left_out := ", ".join(f"{n:,} {how}" for how, n in left_out.items() if n):
        subject += f"; {counts_left_out}"
    if report.watched and report.watched.is_nothing and report.ok:
        verdict, tally = ("nothing was watched", _COLOURS["warning"]), "no JAX program ran"
        return Text.assemble(verdict, f": {tally}{subject}")
    closing = f"\n{_watched(report.watched)}" if report.watched else ""
    if report.ok and report.vouches_for:
        closing = f". This says {report.vouches_for}."
    return Text.assemble(verdict, f": {tally}{subject}{closing}")


def unfolded(report: "Report", verbose: bool) -> tuple[tuple[Finding, ...], tuple[str, ...]]:
    """The findings and the remarks to show. A profile's notes become one remark."""
    if verbose or report.watched is None:
        return report.findings, report.notes
    notes = collections.Counter(f.rule for f in report.findings if f.severity == "note")
    rules = ", ".join(f"{count} {rule}" for rule, count in notes.most_common())
    folded = [f"Little is lost to {counted(notes.total(), 'note')} ({rules}); --verbose shows all."]
    return report.errors + report.warnings, (*folded[: len(notes)], *report.notes)


def _saved(report: "Report") -> Text:
    total, shown = sum(row.bytes for row in report.saved), report.saved[:_SAVED_SHOWN]
    lines = [f"saved for the gradient, before XLA's fusion: {size(total)}"]
    lines += [f"  {size(row.bytes):>10}  {short_path(row.file)}:{row.line}" for row in shown]
    if rest := report.saved[_SAVED_SHOWN:]:
        lines.append(
            f"  {size(sum(r.bytes for r in rest)):>10}  {counted(len(rest), 'other line')}"
        )
    return Text("\n".join(map(printable, lines)))


def concise_line(finding: Finding) -> str:
    column = finding.indent + (finding.columns[0] if finding.columns else 0) + 1
    place = f"{short_path(finding.file)}:{finding.line}:{column}"
    return printable(f"{place}: {finding.rule} {finding.message}")


def concise(report: "Report", verbose: bool = False) -> str:
    findings, remarks = unfolded(report, verbose)
    closing = (f"note: {printable(remark)}" for remark in remarks)
    return "\n".join([*map(concise_line, findings), *closing, summary(report).plain])


def show_report(report: "Report", width: int | None = None, verbose: bool = False) -> Text:
    findings, remarks = unfolded(report, verbose)
    closing = [Text.assemble(("note: ", _COLOURS["note"]), printable(r)) for r in remarks]
    blocks = [show_finding(finding, width) for finding in findings]
    blocks += [_saved(report)] if report.saved else []
    return Text("\n\n").join([*blocks, Text("\n").join([*closing, summary(report)])])
