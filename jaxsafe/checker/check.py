"""`check` and `assert_safe`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from .._internals.absent_device import Answers
from .._internals.tracing import locating_failures
from .._program.ir import Program
from .._program.locate import Place, fallback_place
from .._program.passes import Gradient, Passes, Wrt, name_of
from ..report import Report, UnsafeError
from .collector import Collector
from .examine import examine
from .options import Options
from .passes import Stopped, limited_passes
from .rules import rule_named, scalar_indexing, unchecked
from .thresholds import Thresholds

_VOUCHES_FOR = "whether it stays on the device, and not whether its values or gradients are right"


def check(
    fn: Callable[..., Any],
    /,
    *args: Any,
    wrt: Wrt = 0,
    platform: str = "cuda",
    ignore: str | Iterable[str] = (),
    select: str | Iterable[str] = (),
    thresholds: Thresholds | None = None,
) -> Report:
    """Say whether `fn(*args)` and its gradient stay on the device, and where they do not.

    The function is traced and lowered, never compiled or run, so no accelerator is needed.

    ```python
    report = jaxsafe.check(lambda x: sum(x * x), jnp.ones(100))
    assert [finding.rule for finding in report.findings] == ["scalar-indexing"]
    ```

    Args:
        fn: Any callable, or a module. Bind keyword arguments with `functools.partial`.
        *args: Any pytrees. Arrays and `jax.ShapeDtypeStruct`s are traced; the rest is static.
        wrt: The position in `args` of the argument to differentiate, a tuple of positions, or
            `None` to examine only the forward pass.
        platform: `"cuda"`, `"rocm"`, `"tpu"` or `"cpu"`.
        ignore: The names of rules not to apply.
        select: The names of advisory rules to apply as well.
        thresholds: The smallest sizes that each rule reports.

    Returns:
        The report. An exception that `fn` itself raises is passed on.

    Raises:
        TypeError: If `fn` is not callable, or an option has the wrong type.
        ValueError: If the platform or a rule is unknown, or `wrt` is out of range.
    """
    if not callable(fn):
        raise TypeError(f"check takes a function and then its arguments, but got {fn!r:.80} first.")
    options = Options.validated(platform, ignore, thresholds, select)
    return check_with(fn, args, wrt, options, fallback_place(fn))


def check_with(
    fn: Callable[..., Any], args: tuple[Any, ...], wrt: Wrt, options: Options, fallback: Place
) -> Report:
    collector = Collector(options, fallback)
    passes = limited_passes(fn, args, {}, wrt, collector, answers := Answers(options.platform))
    done = examine_passes(passes, wrt, collector)
    examined, notes = done.passes, list(done.notes)
    if answers.has_listed_devices:
        notes.append(
            f"It calls jax.devices, which lists this machine's. If it branches on them, the path "
            f"for {options.platform} was not examined; jax.default_backend() is answered for that."
        )
    subject = f"{name_of(fn)} ({examined}, for {options.platform})"
    if skipped := sorted(
        name
        for name in options.select - options.ignore
        if not rule_named(name).find and rule_named(name).is_advisory
    ):
        notes.append(
            f"Not applied, since only a run or `diagnose` shows them: {', '.join(skipped)}."
        )
    return dataclasses.replace(collector.report(subject, *notes), vouches_for=_VOUCHES_FOR)


@dataclasses.dataclass
class Examination:
    passes: str = "forward only"
    """Which were examined."""
    notes: tuple[str, ...] = ()
    """Why the others were not."""
    forward_program: Program | None = None
    gradient: Gradient | None = None
    gradient_program: Program | None = None


def _is_training_step(program: Program | None, passes: Passes) -> bool:
    """Whether a function takes its own gradient, and returns arrays like its parameters."""
    if program is None or not any(op.is_transposed for op in program.ops):
        return False
    returned = {value.type.shape for value in program.outputs if hasattr(value.type, "shape")}
    is_loss = len(program.outputs) == 1 and returned == {()}
    return not is_loss and {program.inputs[i].type.shape for i in passes.chosen} <= returned


def examine_passes(
    passes: Passes, wrt: Wrt, collector: Collector, skips_training_steps: bool = False
) -> Examination:
    """Collect the faults of each pass."""
    options = collector.options
    try:
        forward = passes.forward
    except Stopped as stopped:
        collector.add(stopped.fault)
        note = "Tracing stopped at the line above; the rest and the gradient were not examined."
        return Examination("part of the forward pass", (note,))
    program, faults = examine(forward.jaxpr, options)
    collector.extend(faults)
    forward_only = lambda *notes: Examination(notes=notes, forward_program=program)

    if wrt is None:
        return forward_only()
    if not passes.is_differentiable:
        lacking = "the result" if passes.chosen else f"the arguments at wrt={wrt}"
        return forward_only(
            f"There is nothing to differentiate: no floating-point array is in {lacking}."
        )
    if skips_training_steps and _is_training_step(program, passes):
        return Examination("with its own gradient", forward_program=program)
    errors = collector.report("").errors
    elements = sum(f.count for f in errors if f.rule == scalar_indexing.RULE.name)
    if elements >= options.thresholds.max_differentiated_elements:
        return forward_only(
            f"The gradient was not examined: with {elements:,} single elements it is slow to "
            "trace. Repair the scalar indexing first, or raise max_differentiated_elements."
        )

    try:
        with locating_failures():
            gradient = passes.gradient()
    except Stopped as stopped:
        collector.add(stopped.fault, in_gradient=True)
        note = "Tracing the gradient stopped; the rest of it was not examined."
        return Examination("forward and part of the gradient", (note,), program)
    except Exception as error:
        collector.add(unchecked.no_gradient(error), in_gradient=True)
        return forward_only()
    gradient_program, faults = examine(gradient.jaxpr, options)
    collector.extend(faults, in_gradient=True)
    return Examination("forward and gradient", (), program, gradient, gradient_program)


def assert_safe(
    fn: Callable[..., Any],
    /,
    *args: Any,
    wrt: Wrt = 0,
    platform: str = "cuda",
    ignore: str | Iterable[str] = (),
    select: str | Iterable[str] = (),
    thresholds: Thresholds | None = None,
) -> Report:
    """As `check`, but raise if the report has an error. It suits a test.

    ```python
    jaxsafe.assert_safe(lambda x: jnp.sum(x * x), jnp.ones(100))
    ```

    Args:
        fn: As for `check`, like all the other arguments.

    Returns:
        The report, which may hold warnings and notes.

    Raises:
        UnsafeError: If a finding is an error. Its `report` is the whole report.
    """
    __tracebackhide__ = True
    report = check(
        fn, *args, wrt=wrt, platform=platform, ignore=ignore, select=select, thresholds=thresholds
    )
    if not report.ok:
        raise UnsafeError(report)
    return report
