"""`jaxsafe run --nans`: diagnose the first compiled call that makes a NaN or an infinity."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._guard.session import Session
from .._internals import events, jaxprs
from .._internals.events import Launch
from .._internals.stacks import live_stack
from .._program.trace import is_floating
from ..checker.collector import Collector
from . import non_finite
from .first_run import FirstRun
from .subject import Subject, probing


def _counts(arrays: Sequence[Any]) -> tuple[int, int]:
    """How many NaN there are, and how many infinities."""
    nans = infinities = 0
    for array in filter(is_floating, arrays):
        array = array[...] if isinstance(array, jax.Ref) else array
        shards = getattr(array, "addressable_shards", None)
        for part in [shard.data for shard in shards] if shards else [array]:
            if not np.isfinite(host := np.asarray(part)).all():
                nans, infinities = nans + np.isnan(host).sum(), infinities + np.isinf(host).sum()
    return nans, infinities


class _FirstNaN:
    def __init__(self, collector: Collector):
        self._collector = collector
        self._harmless: dict[int, tuple[int, int]] = {}
        """By program, the most NaN and infinities that were found to be no fault."""

    def after_step(self, launch: Launch, step: int, name: str) -> None:
        if launch.inputs is None or launch.program is None:
            return
        with jax.transfer_guard("allow"):
            made = _counts(launch.results)
            harmless = self._harmless.get(id(launch.program.jaxpr), (0, 0))
            if made[0] <= harmless[0] and made[1] <= harmless[1]:
                return
        jaxpr, inputs = launch.program.jaxpr, launch.inputs
        with probing():
            results = jaxprs.result_names(jaxpr)
            subject = Subject(jaxpr, inputs.values, inputs.names, results)
            found = list(non_finite.faults(subject, FirstRun(subject).rows))
        # A state may hold an infinity on purpose, and data may mark gaps with NaN. Neither was made
        # by this call, and neither matters unless a result has gained NaN.
        with jax.transfer_guard("allow"):
            given = _counts(inputs.values)
        if made[0] <= given[0]:
            found = [pair for pair in found if not pair[0].kind.startswith("input ")]
        self._harmless[id(jaxpr)] = made if not found else harmless
        events.keeps_inputs = not found  # the rest of the run is at full speed
        for fault, is_backward in found:
            message = f"in step {step:,}, a call of `{name}`, {fault.message}"
            stack = fault.where.called_from(live_stack())
            fault = dataclasses.replace(fault.detached(), message=message, stack=stack)
            self._collector.add(fault, "backward" if is_backward else "forward")


@contextlib.contextmanager
def watch_for_nans(session: Session) -> Iterator[None]:
    session.after_step, events.keeps_inputs = _FirstNaN(session.recorder.collector).after_step, True
    try:
        yield
    finally:
        events.keeps_inputs = False
