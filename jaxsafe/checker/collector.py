"""The one stage that turns faults into findings: it locates, suppresses, groups and grades them."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable

from .._program.locate import UNKNOWN, Place, related_places, source_at, user_place
from ..report import Finding, Phase, Severity
from ..report.finding import identity, merged
from .allow import allowed_in, allowed_now
from .options import Options
from .rule import Fault


@dataclasses.dataclass
class Group:
    """The faults of one rule and kind on one line."""

    finding: Finding
    rank: tuple[bool, bool]
    """The gradient repeats the forward pass, so only the faults of the lowest rank are counted."""
    is_jaxsafes_own: bool
    is_announced: bool = False
    """Whether a Python warning has been issued for it."""


class Collector:
    """The findings of one check, guard or test.

    Args:
        options: What to suppress, and how to grade.
        fallback: The place of a fault that has no frame of the user's.
        excuse: A further test of whether a fault is to be suppressed.
        may_suppress: False to keep every fault.
    """

    def __init__(
        self,
        options: Options,
        fallback: Place = UNKNOWN,
        excuse: Callable[[Fault], bool] | None = None,
        may_suppress: bool = True,
    ):
        self._may_suppress = may_suppress
        self.options, self._fallback, self._excuse = options, fallback, excuse
        self._groups: dict[Hashable, Group] = {}

    def locate(self, fault: Fault) -> Place:
        return user_place(fault.where) or self._fallback

    def suppresses(self, fault: Fault) -> bool:
        name = fault.exempted_as or fault.rule.name
        exempt = (
            self.options.ignore | allowed_now.get() | fault.allowed | allowed_in(fault.named_scopes)
        )
        return name in exempt or bool(self._excuse and self._excuse(fault))

    def grade(self, fault: Fault) -> Severity:
        return fault.severity or fault.rule.severity

    def add(
        self, fault: Fault, phase: Phase | None = None, *, in_gradient: bool = False
    ) -> Group | None:
        """Count a fault, unless it is suppressed.

        Args:
            fault: The fault.
            phase: Its phase, if that is not to be read off the fault.
            in_gradient: Whether it is from a gradient whose forward pass has been added apart.
        """
        if self._may_suppress and self.suppresses(fault):
            return None
        is_backward = in_gradient or fault.is_from_differentiation
        finding = self._finding(fault, phase or ("backward" if is_backward else "forward"))
        key, rank = identity(finding), (in_gradient, finding.phase == "backward")
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = Group(finding, rank, fault.is_jaxsafes_own)
        elif rank < group.rank:
            group.finding, group.rank = finding, rank
        elif rank == group.rank:
            group.finding = merged(group.finding, finding)
        return group

    def extend(self, faults: Iterable[Fault], *, in_gradient: bool = False) -> list[Group]:
        return [group for fault in faults if (group := self.add(fault, in_gradient=in_gradient))]

    def groups(self) -> list[Group]:
        return list(self._groups.values())

    def findings(self) -> tuple[Finding, ...]:
        return tuple(group.finding for group in self.groups())

    def copy(self) -> "Collector":
        """A collector that starts with these findings, and leaves this one as it is."""
        twin = copy.copy(self)
        twin._groups = {key: copy.copy(group) for key, group in list(self._groups.items())}
        return twin

    def _finding(self, fault: Fault, phase: Phase) -> Finding:
        place = self.locate(fault)
        source, columns = source_at(place)
        return Finding(
            rule=fault.rule.name,
            severity=self.grade(fault),
            phase=phase,
            file=place.file,
            line=place.line,
            message=fault.message,
            hint=fault.hint,
            why=fault.rule.why,
            count=fault.count,
            frequency=fault.frequency,
            function=place.function,
            source=source,
            columns=columns,
            related=(*related_places(fault.where), *fault.also_at),
            kind=fault.kind,
            cost=fault.cost,
        )
