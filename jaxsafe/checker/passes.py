"""Trace a function's passes within the limits, and turn each way of stopping into a fault."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._internals import canaries, constants, patches, tracing
from .._internals.absent_device import Answers, answering
from .._program.passes import Passes, Wrt
from ..report.finding import STOPPED_TRACING
from .allow import allowed_at, allowed_here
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


def _stopped(fault: Fault, collector: Collector) -> Stopped:
    """Whatever exempts the fault or lowers its severity, the rest of the program is unexamined."""
    if collector.suppresses(fault) or collector.grade(fault) != "error":
        return Stopped(unchecked.cut_short(fault))
    is_unchecked = fault.rule is unchecked.RULE
    return Stopped(fault if is_unchecked else dataclasses.replace(fault, kind=STOPPED_TRACING))


def limited_passes(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    wrt: Wrt,
    collector: Collector,
    answers: Answers | None = None,
) -> Passes:
    """Passes that raise `Stopped` at a fault. Any other exception is the traced code's own.

    Give `answers` if the passes will never run, so that the code may be told another platform.
    """

    @contextlib.contextmanager
    def around(is_gradient: bool) -> Iterator[None]:
        most = collector.options.thresholds.max_equations * (GRADIENT_GROWTH if is_gradient else 1)
        try:
            as_if_on = answers.platform if answers else ""
            with (
                tracing.inspecting(tracing.CHECKING, Limits(collector, most), as_if_on),
                answering(answers),
                patches.applied(*constants.PATCHES),
            ):
                yield
        except LimitReached as limit:
            raise _stopped(limit.fault, collector) from None
        except Exception as error:
            if tracing.needs_absent_library(error):
                raise Stopped(unchecked.absent_library(error)) from None
            fault = host_sync.from_exception(error, allowed_at(error) | allowed_here())
            if fault is None:
                raise
            raise _stopped(fault, collector) from None

    passes = Passes(fn, args, kwargs, wrt, around)
    collector.extend(map(unchecked.blind, canaries.blind_spots(canaries.CHECKING)))
    return passes
