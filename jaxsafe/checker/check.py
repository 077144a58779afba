"""`check` and `assert_safe`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from .._internals.absent_device import Answers
from .._internals.tracing import locating_failures
from .._program.locate import Place, fallback_place
from .._program.passes import Passes, Wrt, name_of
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
    examined, *notes = examine_passes(passes, wrt, collector)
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
        notes.append(f"Not applied, since only a run shows them: {', '.join(skipped)}.")
    return dataclasses.replace(collector.report(subject, *notes), vouches_for=_VOUCHES_FOR)


def examine_passes(passes: Passes, wrt: Wrt, collector: Collector) -> tuple[str, ...]:
    """Collect the faults of each pass. Returns which were examined, and why the others were not."""
    options = collector.options
    try:
        forward = passes.forward
    except Stopped as stopped:
        collector.add(stopped.fault)
        note = "Tracing stopped at the line above; the rest and the gradient were not examined."
        return "part of the forward pass", note
    collector.extend(examine(forward.jaxpr, options))

    if wrt is None:
        return ("forward only",)
    if not passes.is_differentiable:
        lacking = "the result" if passes.chosen else f"the arguments at wrt={wrt}"
        note = f"There is nothing to differentiate: no floating-point array is in {lacking}."
        return "forward only", note
    elements = sum(
        f.count for f in collector.report("").errors if f.rule == scalar_indexing.RULE.name
    )
    if elements >= options.thresholds.max_differentiated_elements:
        return "forward only", (
            f"The gradient was not examined: with {elements:,} single elements it is slow to "
            "trace. Repair the scalar indexing first, or raise max_differentiated_elements."
        )

    try:
        with locating_failures():
            gradient = passes.gradient()
    except Stopped as stopped:
        collector.add(stopped.fault, in_gradient=True)
        note = "Tracing the gradient stopped; the rest of it was not examined."
        return "forward and part of the gradient", note
    except Exception as error:
        collector.add(unchecked.no_gradient(error), in_gradient=True)
        return ("forward only",)
    collector.extend(examine(gradient.jaxpr, options), in_gradient=True)
    return ("forward and gradient",)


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
