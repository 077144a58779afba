"""One guard's state, and what it makes of each event."""

import dataclasses
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from .._internals import canaries, tracing
from .._internals.events import Launch
from .._internals.requests import Request
from .._internals.stacks import Stack, live_stack
from .._program.locate import UNKNOWN, acting_library, is_frameworks_own
from ..checker import costs
from ..checker.collector import Collector, Group
from ..checker.options import Options
from ..checker.rule import Fault
from ..checker.rules import eager_dispatch, host_callback, host_sync, unchecked
from ..checker.rules.recompile import Cause
from ..report import Phase, Report
from .elements import Elements
from .profile.profile import Profile
from .programs import Programs
from .recompiles import Recompile, Recompiles

Mode = Literal["error", "warn", "record", "profile"]
MODES = typing.get_args(Mode)
Scope = Literal["task", "thread", "process"]
"""What a guard covers: the task that entered it, with those that it starts; or more."""
Excuse = Callable[[Fault], bool]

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
        if self._is_profile and fault.runs == host_callback.ON_FAILURE:
            fault = dataclasses.replace(fault, severity="warning")
        return self.record(fault, "backward" if tracing.is_transposing() else None)


class Session:
    def __init__(self, mode: Mode, options: Options, scope: Scope, excuse: Excuse | None):
        self.mode, self.scope = mode, scope
        self.thread = threading.get_ident()
        self._has_proved_hooks = False
        self._blind_spots: set[str] = set()
        self._entry = live_stack()
        self.lock = threading.RLock()
        self._thresholds = options.thresholds
        self._is_profile = mode == "profile"
        self.recorder = _Recorder(Collector(options, UNKNOWN, excuse), self._is_profile)
        self.programs = Programs(
            options, self.recorder.record_compiled, mode == "error", scope == "process"
        )
        self._elements = Elements(options.thresholds)
        self._recompiles = Recompiles(options.thresholds)
        self.profile = Profile(options.thresholds) if self._is_profile else None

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

    def on_compile(self, seconds: float) -> None:
        if self.profile:
            self.profile.compiled(seconds)

    def on_upload(self, values: Sequence[Any]) -> None:
        if self.profile:
            self.profile.uploaded(values)

    def on_launch(self, launch: Launch) -> None:
        ran = self.programs.after(launch)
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
            is_rare = found.compilations < self._thresholds.recompiled_values
            if found.is_librarys_own or (is_rare and found.cause in _MADE_ANEW):
                fault = dataclasses.replace(fault, severity="note")
        elif found.is_frameworks and found.cause not in _STATIC:
            return
        else:
            fault = dataclasses.replace(fault, cost=0.0)
        self.recorder.record(fault)

    def on_read(self, arrays: Sequence[Any], request: Request, stack: Stack) -> None:
        if self.profile and self._is_profile:
            self.profile.stalls.read(arrays, request, stack)
        elif not (request.is_explicit or is_frameworks_own(stack)):
            self.recorder.record(host_sync.eager_read(request.spelling, stack))

    def on_element(
        self, visit: Callable[[Elements], tuple[Fault, int] | None], stack: Stack
    ) -> None:
        if is_frameworks_own(stack) or (found := visit(self._elements)) is None:
            return
        fault, visited = found
        if self._is_profile:
            is_minor = visited < self._thresholds.profiled_elements or acting_library(stack)
            cost = fault.count * costs.EAGER_OPERATION
            fault = dataclasses.replace(fault, cost=cost, severity="note" if is_minor else None)
        self.recorder.record(fault)

    def report(self) -> Report:
        collector = self.recorder.collector.copy()
        if self.profile is None:
            return Report(collector.findings(), SUBJECT)
        # A loop over elements launches many operations too, and is one fault.
        errors = {(f.file, f.line) for f in collector.findings() if f.severity == "error"}
        for fault in self.profile.faults():
            if fault.rule is not eager_dispatch.RULE or collector.locate(fault)[:2] not in errors:
                collector.add(fault, "eager")
        return Report(collector.findings(), SUBJECT, watched=self.profile.watched())
