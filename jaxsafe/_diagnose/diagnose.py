"""`diagnose`."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._internals.jaxprs import Jaxpr
from .._program.ir import Program
from .._program.locate import Place, fallback_place, user_place
from .._program.passes import Passes, Wrt, name_of
from .._program.saved import saved_values
from .._program.trace import is_floating
from ..checker.check import Examination, examine_passes
from ..checker.collector import Collector
from ..checker.options import Options
from ..checker.passes import limited_passes
from ..checker.rules import all_rules, unchecked, zero_gradient
from ..checker.thresholds import Thresholds
from ..report import Report, SavedBytes
from . import indices, non_finite
from .first_run import CAUSE, FirstRun
from .subject import Subject, probing

_NEED_VALUES = "non-finite, out-of-range, racy-scatter and matmul-precision"


def diagnose(
    fn: Callable[..., Any],
    /,
    *args: Any,
    wrt: Wrt = 0,
    platform: str = "cuda",
    ignore: str | Iterable[str] = (),
    select: str | Iterable[str] = (),
    thresholds: Thresholds | None = None,
) -> Report:
    """Name the line behind a NaN, zero, wrong or huge gradient.

    It does all that `check` does, and then runs the function and its gradient, with probes, on
    whatever device there is. No argument is changed, donated or deleted.

    ```python
    report = jaxsafe.diagnose(lambda x: jnp.linalg.norm(x), jnp.zeros(3))
    assert (report.errors[0].rule, report.errors[0].phase) == ("non-finite", "backward")
    ```

    Args:
        fn: As for `check`, like all the other arguments. If an array is a `jax.ShapeDtypeStruct`,
            nothing is run, and a note says which rules were left out.

    Returns:
        The report. Its `saved` lists what the forward pass keeps for the gradient, by line.

    Raises:
        TypeError: If `fn` is not callable, or an option has the wrong type.
        ValueError: If the platform or a rule is unknown, or `wrt` is out of range.
    """
    if not callable(fn):
        raise TypeError(f"diagnose takes a function and then its arguments, but got {fn!r:.80}.")
    options = Options.validated(platform, ignore, thresholds, select)
    return diagnose_with(fn, args, wrt, options, fallback_place(fn))


def diagnose_with(
    fn: Callable[..., Any], args: tuple[Any, ...], wrt: Wrt, options: Options, fallback: Place
) -> Report:
    advisory = frozenset(rule.name for rule in all_rules() if rule.is_advisory)
    collector = Collector(dataclasses.replace(options, select=advisory), fallback)
    passes = limited_passes(fn, args, {}, wrt, collector)
    done = examine_passes(passes, wrt, collector, skips_training_steps=True)
    notes = list(done.notes)
    if done.gradient and done.forward_program:
        cut = zero_gradient.faults(done.forward_program, passes.chosen, passes.input_names)
        collector.extend(cut, in_gradient=True)
    if not passes.is_traced:
        notes.append(f"Nothing was run, so {_NEED_VALUES} were left out.")
    elif any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in passes.values):
        notes.append(f"An argument has no values, so {_NEED_VALUES} were left out.")
    else:
        with probing():
            _run(passes, done, collector)
    program = done.gradient_program or done.forward_program
    report = collector.report(f"{name_of(fn)} ({done.passes}, for {options.platform})", *notes)
    return dataclasses.replace(report, saved=_saved(program, fallback) if program else ())


def _cotangents(jaxpr: Jaxpr) -> list[Any]:
    """1 for a loss. Ones for an array would cancel in a softmax or a norm, so they are varied."""
    random = np.random.default_rng(0)
    cotangents = []
    for aval in filter(is_floating, jaxpr.out_avals):
        host = random.uniform(0.5, 1.5, aval.shape) if aval.size > 1 else np.ones(aval.shape)
        is_sharded = any(aval.sharding.spec)
        array = jnp.asarray(host, aval.dtype)
        cotangents.append(jax.device_put(array, aval.sharding.spec) if is_sharded else array)
    return cotangents


def _subjects(passes: Passes, done: Examination) -> tuple[Callable[[], Subject], Subject]:
    """The forward pass, which is seldom needed by itself, and all that there is to run."""
    call, names, inputs = passes.forward, passes.input_names, passes.values
    forward = lambda: Subject(call.jaxpr, inputs, names, call.output_names)
    if done.gradient is None:
        return forward, forward()
    is_float = list(map(is_floating, call.jaxpr.out_avals))
    by_kind = sorted(zip(call.output_names, is_float), key=lambda pair: not pair[1])
    outputs = [*(name for name, _ in by_kind), *(names[i] for i in passes.chosen)]
    cotangents = _cotangents(call.jaxpr)
    given, given_names = [*inputs, *cotangents], [*names, *["a cotangent"] * len(cotangents)]
    return forward, Subject(done.gradient.jaxpr, given, given_names, outputs, len(passes.chosen))


def _run(passes: Passes, done: Examination, collector: Collector) -> None:
    options = collector.options
    try:
        forward, subject = _subjects(passes, done)
        emulates = options.platform == "cuda" and "matmul-precision" not in options.ignore
        first = FirstRun(subject, is_derived=done.gradient is not None, emulates_tf32=emulates)
        if done.gradient and done.forward_program and _may_collide(done.forward_program):
            collector.extend(indices.faults(FirstRun(forward()).rows))
        explain(subject, first, collector)
        for fault in first.precision_faults(options.thresholds.tf32_percent / 100):
            collector.add(fault)
    except jax.errors.JaxRuntimeError:
        raise  # the program's own, such as a failed `eqx.error_if`
    except Exception as error:
        collector.add(unchecked.own_failure("running the program", error))


def explain(subject: Subject, first: FirstRun, collector: Collector) -> None:
    """Collect what a run's probes found, and the origins of any result that is not finite."""
    rows = {key: row for key, row in first.rows.items() if key[1] != CAUSE}
    collector.extend(indices.faults(rows), in_gradient=False)
    if not first.is_finite and "non-finite" not in collector.options.ignore:
        for fault, is_backward in non_finite.faults(subject, first.rows):
            collector.add(fault, "backward" if is_backward else "forward")


def _may_collide(program: Program) -> bool:
    return any(indices.COLLISION in indices.probes_of(op, False) for op in program.ops)


def _saved(program: Program, fallback: Place) -> tuple[SavedBytes, ...]:
    by_line: collections.Counter[tuple[str, int]] = collections.Counter()
    for saved in saved_values(program):
        by_line[(user_place(saved.op.stack) or fallback)[:2]] += saved.nbytes
    return tuple(SavedBytes(*place, count) for place, count in by_line.most_common() if count)
