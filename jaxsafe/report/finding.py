import dataclasses
from collections.abc import Hashable, Iterable
from typing import Literal

Severity = Literal["error", "warning", "note"]
Phase = Literal["forward", "backward", "eager"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

# Two kinds that the commands treat specially.
STOPPED_TRACING = "stopped tracing"
LIBRARYS_OWN = "a library's own"

_RAREST_FIRST = ("only on failure", "only in one branch", "once", "per loop step")
_ROLES = ("library", "rule", "call", "also")
_RELATED_PER_ROLE = 3


@dataclasses.dataclass(frozen=True)
class Location:
    """Another place that helps to explain a finding.

    ```python
    total = lambda x: sum(x)
    (finding,) = jaxsafe.check(lambda x: 2 * total(x), jnp.ones(20)).findings
    assert [place.role for place in finding.related] == ["call"]
    ```

    Attributes:
        role: `"rule"` (a custom derivative rule), `"call"` (a caller of the reported line),
            `"library"` (the line of a library that holds the fault) or `"also"` (another line
            that must change with it).
        file: The path of the file.
        line: The line in it, from 1.
        function: The function that holds the line.
    """

    role: Literal["rule", "call", "library", "also"]
    file: str
    line: int
    function: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault, at one line of the user's code. `str` shows it as a report does.

    ```python
    (finding,) = jaxsafe.check(lambda x: sum(x), jnp.ones(20)).findings
    assert (finding.rule, finding.phase, finding.count) == ("scalar-indexing", "forward", 20)
    ```

    Attributes:
        rule: The rule's name, such as `"host-callback"`.
        severity: `"error"`, `"warning"` or `"note"`.
        phase: `"forward"`, `"backward"` (only the gradient has it) or `"eager"`.
        file: The path of the user's file.
        line: The line in it, from 1.
        message: What happens there.
        hint: What to write instead.
        why: Why it matters on an accelerator.
        count: How many callbacks, elements, steps or reads the finding stands for.
        frequency: `"once"`, `"per loop step"`, `"only on failure"` or `"only in one branch"`;
            in a profile also a rate, such as `"on 20 of 20 steps"`.
        function: The function that holds the line.
        source: The text of the line, where it can be read.
        columns: The start and end of the expression in `source`, from 0, where known.
        related: The derivative rule, the callers and the library lines involved.
        kind: Tells apart the findings of one rule on one line, such as two kinds of callback.
        cost: In a profile, about how many seconds it loses. It ranks findings, and is no timing.
        indent: How many characters come before `source` on its line.
    """

    rule: str
    severity: Severity
    phase: Phase
    file: str
    line: int
    message: str
    hint: str
    why: str = ""
    count: int = 1
    frequency: str = "once"
    function: str = ""
    source: str = ""
    columns: tuple[int, int] | None = None
    related: tuple[Location, ...] = ()
    kind: str = ""
    cost: float = 0.0
    indent: int = 0

    def __str__(self) -> str:
        from .text import show_finding

        return show_finding(self).plain


def leaves_unexamined(finding: Finding) -> bool:
    return finding.rule == "unchecked" or finding.kind == STOPPED_TRACING


def identity(finding: Finding) -> tuple[str, str, str, int]:
    """Equal for findings that are reported as one."""
    return finding.rule, finding.kind, finding.file, finding.line


def merged(first: Finding, second: Finding) -> Finding:
    """Two findings of one identity as one, in the words of the more severe."""
    worse = min(first, second, key=lambda finding: SEVERITIES.index(finding.severity))
    frequencies, frequency = (first.frequency, second.frequency), worse.frequency
    if all(one in _RAREST_FIRST for one in frequencies):
        frequency = max(frequencies, key=_RAREST_FIRST.index)
    places = dict.fromkeys(first.related + second.related)
    by_role = ([place for place in places if place.role == role] for role in _ROLES)
    return dataclasses.replace(
        worse,
        count=first.count + second.count,
        cost=first.cost + second.cost,
        frequency=frequency,
        related=tuple(place for group in by_role for place in group[:_RELATED_PER_ROLE]),
    )


def combined(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The findings of several reports, with those of one identity merged."""
    groups: dict[Hashable, Finding] = {}
    for finding in findings:
        key = identity(finding)
        groups[key] = merged(groups[key], finding) if key in groups else finding
    return tuple(groups.values())
