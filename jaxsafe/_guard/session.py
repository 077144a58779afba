"""One guard's state, and what it makes of each event."""

import dataclasses
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from .._internals import canaries, tracing
from .._internals.events import Launch
from .._internals.requests import Request
from .._internals.stacks import CallPath, Stack, live_stack
from .._program.locate import UNKNOWN, acting_library, is_frameworks_own, is_users
from ..checker import costs
from ..checker.collector import Collector, Group
from ..checker.options import Options
from ..checker.rule import Fault
from ..checker.rules import (
    all_rules,
    eager_dispatch,
    host_callback,
    host_sync,
    recompile,
    scalar_indexing,
    unchecked,
)
from ..checker.rules.recompile import Cause
from ..report import Finding, Phase, Report
from ..report.units import counted
from .elements import Elements, Visited, role_of
from .profile.profile import Profile
from .programs import ONLY_TO_LOG, Programs, Ran
from .recompiles import Recompile, Recompiles

Mode = Literal["error", "warn", "record", "profile"]
MODES = typing.get_args(Mode)
Scope = Literal["task", "thread", "process"]
"""What a guard covers: the task that entered it, with those that it starts; or more."""
Triage = Callable[[Fault], Fault | None]

SUBJECT = "the guarded code"
_MADE_ANEW = (Cause.FUNCTION, Cause.ARGUMENT, Cause.BODY)
# What the user's own values can cause, even deep inside a framework.
_STATIC = (Cause.NUMBER, Cause.SETTING, Cause.OBJECT, Cause.FUNCTION, Cause.ARGUMENT)


class _Recorder:
    """Adds faults to a collector, and keeps the groups that the present event has touched."""

    def __init__(self, collector: Collector, is_profile: bool):
        self.collector, self._is_profile = collector, is_profile
        self.touched: list[Group] = []

    def record(self, fault: Fault, phase: Phase | None = "eager") -> bool:
        group = self.collector.add(fault, phase)
        self.touched += filter(None, [group])
        return group is not None

    def record_compiled(self, fault: Fault) -> bool:
        is_librarys = fault.rule is host_callback.RULE and acting_library(fault.where)
        if self._is_profile and fault.runs == ONLY_TO_LOG:
            hint = "None is needed, as long as that branch is seldom taken."
            fault = dataclasses.replace(fault, severity="note", hint=hint)
        elif self._is_profile and (is_librarys or fault.runs == host_callback.ON_FAILURE):
            fault = dataclasses.replace(fault, severity="warning")
        return self.record(fault, "backward" if tracing.is_transposing() else None)


class Session:
    def __init__(self, mode: Mode, options: Options, scope: Scope, triage: Triage | None = None):
        self.mode, self.scope = mode, scope
        self.thread = threading.get_ident()
        self._has_proved_hooks = False
        self._blind_spots: set[str] = set()
        self._entry = live_stack()
        self.lock = threading.RLock()
        self._thresholds = options.thresholds
        self._is_profile = mode == "profile"
        profiled = frozenset(rule.name for rule in all_rules() if rule.is_profiled)
        if self._is_profile:
            options = dataclasses.replace(options, select=options.select | profiled)
        self._selected = options.select & profiled
        self._has_ended = False
        self.after_step: Callable[[Launch, int, str], None] | None = None
        """Takes each step, its number among the calls of its function, and that one's name."""
        self.recorder = _Recorder(Collector(options, UNKNOWN, triage), self._is_profile)
        self.programs = Programs(
            options, self.recorder.record_compiled, mode == "error", scope == "process"
        )
        self._elements = Elements(options.thresholds)
        self._recompiles = Recompiles(options.thresholds)
        self.profile = Profile(options.thresholds) if self._selected else None

    def prove_hooks(self) -> None:
        if not self._has_proved_hooks and canaries.has_backend():
            self._has_proved_hooks = True
            self._record_blind_spots()

    def _record_blind_spots(self) -> None:
        for blind_spot in set(canaries.blind_spots(canaries.WATCHING)) - self._blind_spots:
            self._blind_spots.add(blind_spot)
            self.recorder.record(
                dataclasses.replace(unchecked.blind(blind_spot), stack=self._entry)
            )

    def end(self) -> None:
        if canaries.has_backend():  # Equinox may have been imported since the first program
            self._record_blind_spots()
        # The tallies are complete only now, so this is when a strict guard reacts to them.
        self.recorder.touched += self._add_tallies(self.recorder.collector)
        self._has_ended = True

    def on_compile(self, seconds: float) -> None:
        if self.profile:
            self.profile.compiled(seconds)

    def on_upload(self, values: Sequence[Any]) -> None:
        if self.profile:
            self.profile.uploaded(values)

    def on_launch(self, launch: Launch) -> None:
        ran = self.programs.after(launch)
        self._follow_elements(launch, ran)
        if ran.function and ran.function.is_step:
            ran.function.calls += 1
            if self.after_step:
                self.after_step(launch, ran.function.calls, ran.function.name)
        if self.profile and self.profile.launched(launch, ran) and self._is_profile:
            self._elements.restart()  # an element for each step, as in `rates[step]`, is no loop
        # A gate takes a new program for a compilation, so that its verdict does not depend on
        # whether an earlier test has compiled it. A profile counts only what it saw compiled.
        has_compiled = launch.compile_seconds is not None
        is_counted = has_compiled or (ran.is_new and not self._is_profile)
        if is_counted and ran.program and ran.function and ran.function.is_step:
            found = self._recompiles.see(launch, ran.program, live_stack())
            if found:
                self._record_recompile(found)

    def _record_recompile(self, found: Recompile) -> None:
        fault = found.fault
        if self._is_profile:
            if self._is_minor(found):
                fault = dataclasses.replace(fault, severity="note")
        elif found.is_frameworks and found.cause not in _STATIC:
            return
        else:
            fault = dataclasses.replace(fault, cost=0.0)
        self.recorder.record(fault)

    def _is_minor(self, found: Recompile) -> bool:
        is_frequent = found.repeats >= self._thresholds.eager_repeats
        is_in_loop = any(frame.loops for frame in found.fault.where.frames if is_users(frame))
        if found.is_control_flow and (found.is_librarys_own or found.cause is not Cause.BODY):
            # A library's eager loop is the user's to put under jit, if their own loop calls it.
            return not (is_frequent and is_in_loop)
        is_rare = found.repeats + 1 < self._thresholds.recompiled_values
        # Without a loop, it is compiled only as many times as the script spells the call out.
        is_rare |= not (is_in_loop or is_frequent)
        return found.is_librarys_own or (is_rare and found.cause in _MADE_ANEW)

    def on_read(self, arrays: Sequence[Any], request: Request, path: CallPath) -> None:
        stack = path.stack
        if self.profile and self._is_profile:
            self.profile.stalls.read(arrays, request, path)
        elif not (request.is_explicit or is_frameworks_own(stack)):
            self.recorder.record(host_sync.eager_read(request.spelling, stack))

    def on_index(
        self, array: Any, index: Any, result: Any, is_write: bool, stack: Stack | None
    ) -> None:
        if stack and is_frameworks_own(stack):
            stack = None
        self._record_elements(self._elements.index(array, index, result, is_write, stack))

    def _follow_elements(self, launch: Launch, ran: Ran) -> None:
        function = ran.function
        if launch.is_precompiled or (function and function.is_step):
            self._elements.step(launch)
        elif not launch.is_transformed and not (stack := live_stack()).is_in_hooked_indexing:
            # A program that `grad` or `vmap` derived belongs to no function.
            role = function.role if function else role_of(ran.program.jaxpr) if ran.program else ""
            name = function.name if function else "derived"
            found = self._elements.operation(launch, role, name, stack)
            self._record_elements(None if found and is_frameworks_own(stack) else found)

    def _record_elements(self, found: Visited | None) -> None:
        if found is None:
            return
        fault, visited, stack = found.fault, found.elements, found.fault.where
        if self._is_profile:
            is_minor = visited < self._thresholds.profiled_elements or acting_library(stack)
            cost = fault.count * costs.EAGER_OPERATION
            fault = dataclasses.replace(fault, cost=cost, severity="note" if is_minor else None)
        self.recorder.record(fault)

    def _add_tallies(self, collector: Collector) -> list[Group]:
        if self.profile is None or self._has_ended:
            return []
        faults = list(self.profile.faults() if self._is_profile else self.profile.advice())
        # A loop over elements launches many operations too, and is one fault.
        loops = {
            (f.file, f.line)
            for f in collector.report("").errors
            if f.rule == scalar_indexing.RULE.name
        }
        groups = (
            collector.add(fault, "eager")
            for fault in faults
            if not fault.rule.is_advisory or fault.rule.name in self._selected
            if fault.rule is not eager_dispatch.RULE or collector.locate(fault)[:2] not in loops
        )
        return list(filter(None, groups))

    def report(self) -> Report:
        self._add_tallies(collector := self.recorder.collector.copy())
        report = collector.report(SUBJECT)
        if not (self.profile and self._is_profile):
            return report
        findings = tuple(map(_with_frequency, report.findings))
        return dataclasses.replace(report, findings=findings, watched=self.profile.watched())


def _with_frequency(finding: Finding) -> Finding:
    if finding.rule != recompile.RULE.name:
        return finding
    return dataclasses.replace(finding, frequency=counted(finding.count, "compilation"))
