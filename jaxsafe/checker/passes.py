"""Trace a function's passes within the limits, and turn each way of stopping into a fault."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._internals import canaries, tracing
from .._program.passes import Passes, Wrt
from .allow import allowed_at
from .collector import Collector
from .limits import LimitReached, Limits
from .rule import Fault
from .rules import host_sync, unchecked

GRADIENT_GROWTH = 5
"""How many times the equations of a function its gradient may have."""


class Stopped(Exception):
    """Tracing could not get past a fault."""

    def __init__(self, fault: Fault):
        self.fault = fault


def limited_passes(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    wrt: Wrt,
    collector: Collector,
) -> Passes:
    """Passes that raise `Stopped` at a fault. Any other exception is the traced code's own."""

    @contextlib.contextmanager
    def around(is_gradient: bool) -> Iterator[None]:
        most = collector.options.thresholds.max_equations * (GRADIENT_GROWTH if is_gradient else 1)
        try:
            with tracing.inspecting(tracing.CHECKING, Limits(collector, most)):
                yield
        except LimitReached as limit:
            raise Stopped(limit.fault) from None
        except Exception as error:
            if tracing.needs_absent_library(error):
                raise Stopped(unchecked.absent_library(error)) from None
            fault = host_sync.from_exception(error, allowed_at(error))
            if fault is None:
                raise
            is_exempt = collector.suppresses(fault)
            raise Stopped(unchecked.cut_short(fault) if is_exempt else fault) from None

    passes = Passes(fn, args, kwargs, wrt, around)
    collector.extend(map(unchecked.blind, canaries.blind_spots(canaries.CHECKING)))
    return passes
