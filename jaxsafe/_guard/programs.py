"""Find the program behind each compiled call, and examine it once."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._internals import dispatch
from .._internals.events import JitProgram, Launch
from .._internals.files import is_jax
from .._internals.jaxprs import is_understood, opened
from .._internals.quiet import quietly
from .._internals.stacks import DEFINITION, CallPath, Frame, call_path
from .._internals.wrappers import applies_primitive
from .._program.build import build
from .._program.locate import is_users
from .._program.loops import is_loop
from ..checker.allow import allowed_here
from ..checker.examine import apply_rules, rules_for
from ..checker.options import Options
from ..checker.rule import Fault
from ..checker.rules import host_callback, unchecked
from ..checker.rules.buffer_copy import SmallUpdate, small_updates
from .elements import role_of
from .signatures import codes_of, name_of
from .weak import WeakIdentityMap

ONLY_TO_LOG = "only in a branch that logs"


class _Verdict(NamedTuple):
    faults: list[Fault]
    updates: list[SmallUpdate]


# Shared by all guards, since a test suite starts one for each test.
_verdicts: weakref.WeakKeyDictionary[Any, dict[Hashable, _Verdict]] = weakref.WeakKeyDictionary()


def _with_branch(fault: Fault) -> Fault:
    """Mark a debug callback under a `cond` that computes nothing: a log of every so many steps."""
    if fault.rule is not host_callback.RULE or not fault.op or fault.where.is_breakpoint:
        return fault
    around = next((op for op in fault.op.lineage() if is_loop(op) or len(op.bodies) > 1), None)
    if not fault.op.name.startswith("debug") or around is None or is_loop(around):
        return fault
    is_used = any(value.users or value.escapes for value in around.outputs)
    has_quiet_branch = not all(body.ops for body in around.bodies)
    return (
        dataclasses.replace(fault, runs=ONLY_TO_LOG) if has_quiet_branch and not is_used else fault
    )


def _verdict(program: JitProgram, options: Options) -> _Verdict:
    known = _verdicts.setdefault(program.jaxpr, {})
    key = options.platform, options.thresholds, rules_for(options)
    if key not in known:
        try:
            with quietly():
                built = build(program.jaxpr, options.platform)
                faults = [_with_branch(fault).detached() for fault in apply_rules(built, options)]
            kept = [f for f in faults if f.where.frames or not f.rule.is_about_source]
            known[key] = _Verdict(kept, list(small_updates(built)))
        except Exception as error:
            known[key] = _Verdict([unchecked.own_failure("reading a program", error)], [])
    return known[key]


@dataclasses.dataclass(eq=False)
class Examined:
    """What one guard knows of one program. It does not keep the program alive."""

    faults: list[Fault]
    updates: list[SmallUpdate]
    counted: set[int] = dataclasses.field(default_factory=set)
    """Which of `faults` the collector has taken. The others were exempt wherever it has run."""
    tried: set[tuple[CallPath, frozenset[str]]] = dataclasses.field(default_factory=set)
    has_run: bool = False


@dataclasses.dataclass(eq=False)
class Jitted:
    """What one guard knows of one function under `jax.jit`."""

    name: str
    is_jaxs_own: bool
    is_librarys: bool
    is_step: bool = False
    """Whether a call of it is a step, as opposed to one eager operation."""
    calls: int = 0
    role: str = ""
    """If it is one eager operation, whether that reads, writes or views its first argument."""
    signatures: int = 0
    """At least this many of its entries on the fast path are of programs that were examined."""
    latest: Examined | None = None
    has_several: bool = False
    has_findings: bool = False


class Ran(NamedTuple):
    function: Jitted | None
    program: JitProgram | None
    """`None` if it was not worth looking up."""
    examined: Examined | None
    is_new: bool = False
    """Whether this is the program's first call under this guard."""


class Programs:
    """The programs of one guard.

    Args:
        options: What to examine them for.
        record: Takes a fault, and says whether it was counted.
        repeats: Whether a fault is recorded again at each call, so that each call can be refused.
        sees_every_call: Whether the guard has watched every thread since JAX was imported.
    """

    def __init__(
        self,
        options: Options,
        record: Callable[[Fault], bool],
        repeats: bool,
        sees_every_call: bool,
    ):
        self._options, self._record, self._repeats = options, record, repeats
        self._sees_every_call = sees_every_call
        self._examined: WeakIdentityMap[Examined] = WeakIdentityMap()
        self._transformed: WeakIdentityMap[Examined] = WeakIdentityMap()
        self._functions: WeakIdentityMap[Jitted] = WeakIdentityMap()

    def _examine(self, program: JitProgram) -> Examined:
        known = self._examined.get(program.jaxpr)
        return known or self._examined.set(
            program.jaxpr, Examined(*_verdict(program, self._options))
        )

    def before(self, program: JitProgram | None) -> None:
        """Record the faults of a program that is about to run."""
        if program:
            self._report(self._examine(program))
        elif "host-callback" not in allowed_here():  # that vouches for the executable
            self._record(unchecked.precompiled(call_path().stack))

    def _report(self, examined: Examined) -> None:
        if len(examined.counted) == len(examined.faults) and not (
            self._repeats and examined.faults
        ):
            return
        path = call_path()
        if (path, allowed_here(path)) in examined.tried and not self._repeats:
            return
        examined.tried.add((path, allowed_here(path)))
        for i, fault in enumerate(examined.faults):
            if self._repeats or i not in examined.counted:
                count = 0 if i in examined.counted else fault.count
                stack = fault.where.called_from(path.stack)
                if self._record(dataclasses.replace(fault, stack=stack, count=count)):
                    examined.counted.add(i)

    def after(self, launch: Launch) -> Ran:
        """Identify what has just run. If it took the fast path, record its faults now."""
        function = None if launch.fn is None else self._function(launch.fn)
        program = launch.program
        if function and launch.jitted is not None:
            if self._is_known(function, launch):
                examined = None if function.has_several else function.latest
                if examined:
                    self._report(examined)
                return Ran(function, None, examined)
            program = dispatch.program_of(launch, may_trace=function.is_jaxs_own)
            if program is None:
                self._record(unchecked.untraced(call_path().stack))
                return Ran(function, None, None)
            self.before(program)
        if program is None:
            return Ran(function, None, None)
        # Under an eager transformation this program is not run, so it has no faults of its own.
        examined = self._unexamined(program) if launch.is_transformed else self._examine(program)
        is_new, examined.has_run = not examined.has_run, True
        if function:
            function.is_step = _is_step(function, launch, program)
            if is_new and function.is_jaxs_own:
                function.role = role_of(program.jaxpr) or function.role
            if not launch.is_transformed:
                function.signatures += is_new or launch.compile_seconds is not None
                function.has_several |= function.latest not in (None, examined)
                function.has_findings |= bool(examined.faults or examined.updates)
                function.latest = examined
        return Ran(function, program, examined, is_new)

    def _unexamined(self, program: JitProgram) -> Examined:
        known = self._transformed.get(program.jaxpr)
        return known or self._transformed.set(program.jaxpr, Examined([], []))

    def _function(self, fn: Any) -> Jitted:
        if (known := self._functions.get(fn)) is not None:
            return known
        codes = codes_of(fn)
        is_jaxs_own = bool(codes) and all(is_jax(code.co_filename) for code in codes)
        is_librarys = not any(is_users(Frame(code, DEFINITION)) for code in codes)
        return self._functions.set(fn, Jitted(name_of(fn), is_jaxs_own, is_librarys))

    def _is_known(self, function: Jitted, launch: Launch) -> bool:
        """Whether a call on the fast path can do without looking its program up."""
        if function.latest is None or (function.has_several and function.has_findings):
            return False
        return self._sees_every_call or dispatch.cache_size(launch.jitted) <= function.signatures


def _is_step(function: Jitted, launch: Launch, program: JitProgram) -> bool:
    if applies_primitive(launch.fn):
        return any(is_understood(eqn.primitive.name) for eqn in opened(program.jaxpr)[0].eqns)
    return not (function.is_jaxs_own or (program.is_inline and function.is_librarys))
