"""Hand each event of the hooks to the guards in force, which must never crash the program."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._internals import dispatch, eager, events, patches, tracing
from .._internals.events import JitProgram, Launch
from .._internals.requests import request_at
from .._internals.stacks import Stack, call_path, live_stack
from ..checker.collector import Group
from ..checker.enforce import enforce
from ..checker.rules import unchecked
from .session import SUBJECT, Session

_entered: contextvars.ContextVar[tuple[Session, ...]] = contextvars.ContextVar(
    "jaxsafe_sessions", default=()
)
_running: list[Session] = []
"""Every guard that has not ended, in any thread, outermost first."""


def _in_force() -> list[Session]:
    thread, entered = threading.get_ident(), _entered.get()
    return [
        session
        for session in tuple(_running)
        if session.scope == "process"
        or (session.thread == thread and (session.scope == "thread" or session in entered))
    ]


def _handled(session: Session, activity: str, handle: Callable[[Session], object]) -> list[Group]:
    """Let one guard handle an event. Returns the findings that it added to."""
    recorder = session.recorder
    with session.lock:
        events.thread.is_muted = True
        try:
            handle(session)
        except Exception as error:
            with contextlib.suppress(Exception):  # such as a second RecursionError
                recorder.record(unchecked.own_failure(activity, error, live_stack()))
        finally:
            events.thread.is_muted = False
        touched, recorder.touched = recorder.touched, []
    return touched


def _enforce(session: Session, groups: list[Group]) -> None:
    __tracebackhide__ = True
    if session.mode in ("error", "warn"):
        enforce(groups, SUBJECT, may_raise=session.mode == "error")


def _deliver(activity: str, handle: Callable[[Session], object]) -> None:
    """Every guard records. The innermost strict one that recorded anything decides what happens."""
    __tracebackhide__ = True
    decider = None
    for session in _in_force():
        # A profile only watches, so it must not keep an outer guard from raising.
        if (touched := _handled(session, activity, handle)) and session.mode != "profile":
            decider = session, touched
    if decider:
        _enforce(*decider)


def _users_stack() -> Stack | None:
    """The stack, if the indexing that a hook has seen was not asked for by JAX."""
    path = call_path()
    return path.stack if request_at(path) and not path.stack.is_in_algorithm else None


class _Watcher:
    def on_program(self, program: JitProgram | None) -> None:
        __tracebackhide__ = True

        def handle(session: Session) -> None:
            session.prove_hooks()
            session.programs.before(program)

        _deliver("examining a program", handle)

    def on_compile(self, seconds: float) -> None:
        _deliver("counting a compilation", lambda session: session.on_compile(seconds))

    def on_launch(self, launch: Launch) -> None:
        __tracebackhide__ = True
        _deliver("watching a compiled call", lambda session: session.on_launch(launch))

    def on_upload(self, values: Sequence[Any]) -> None:
        _deliver("watching an upload", lambda session: session.on_upload(values))

    def on_read(self, arrays: Sequence[Any], through: str | None) -> None:
        __tracebackhide__ = True
        # Outside the guard's lock: a callback's thread must not wait for the thread that awaits it.
        if not tracing.is_staging() and (request := request_at(path := call_path(), through)):
            _deliver("watching a read", lambda s: s.on_read(arrays, request, path))

    def on_index(self, array: Any, index: Any, result: Any, is_write: bool) -> None:
        __tracebackhide__ = True

        def handle(session: Session) -> None:
            session.on_index(array, index, result, is_write, _users_stack())

        if not tracing.is_staging():
            _deliver("watching indexing", handle)

    def on_iterate(self, array: Any, elements: Iterator[Any]) -> Iterator[Any]:
        stacks: list[Stack | None] = []
        if not tracing.is_staging():
            _deliver("watching iteration", lambda _: stacks.append(_users_stack()))
        return _followed(array, elements, stacks[0]) if stacks else elements


def _next_element(elements: Iterator[Any]) -> Any:
    """Its frame marks the operations with which JAX slices, so that they are not counted twice."""
    return next(elements, None)


def _followed(array: Any, elements: Iterator[Any], stack: Stack | None) -> Iterator[Any]:
    __tracebackhide__ = True
    i = 0
    while (element := _next_element(elements)) is not None:
        _deliver("watching iteration", lambda s: s.on_index(array, i, element, False, stack))  # noqa: B023
        yield element
        i += 1


events.watcher = _Watcher()


@contextlib.contextmanager
def watching(session: Session) -> Iterator[None]:
    """Blocks may overlap in any order, as those of asyncio tasks do, and may end in any thread."""
    __tracebackhide__ = True
    with patches.applied(tracing.repair_stacks, *dispatch.PATCHES, *eager.PATCHES):
        _entered.set((*(other for other in _entered.get() if other in _running), session))
        _running.append(session)
        try:
            yield
        finally:
            _running.remove(session)
            _entered.set(tuple(other for other in _entered.get() if other in _running))
            # If a hook is blind, no event may have come to run the canaries.
            touched = _handled(session, "ending the guard", Session.end)
    _enforce(session, touched)
