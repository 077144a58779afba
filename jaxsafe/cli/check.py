"""`jaxsafe check FILE.py[:NAME]`, and `jaxsafe diagnose`, which takes the same."""

import argparse
import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import os
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..checker.options import Options
from ..checker.rules import rule_named
from ..report import Report
from ..report.formats import write_report
from ..report.preview import Preview, PreviewError
from .common import CannotRun, Gate, add_report_options, opened_output, settings_for

if TYPE_CHECKING:
    from .._program.locate import Place


def _wrt(text: str) -> int | tuple[int, ...] | None:
    if text.lower() == "none":
        return None
    try:
        positions = tuple(int(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 0, or 0,2, or none") from None
    return positions[0] if len(positions) == 1 else positions


def _add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="FILE.py[:NAME]", help="NAME (default: build) returns (fn, args)"
    )
    parser.add_argument(
        "--wrt", type=_wrt, default=0, help="arguments to differentiate: 0 (default), 0,2 or none"
    )
    add_report_options(parser)


def add_diagnose(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Check a function, then run it and its gradient to find a bad value's line."
    )
    _add_target(parser)
    parser.set_defaults(command=_check, tool="diagnose", gpu=None)


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = "Examine a function and its gradient, without compiling or running them."
    _add_target(parser)
    parser.add_argument(
        "--gpu",
        metavar="CARD",
        help="also compile for this card, with no GPU: a name such as h100, or a description file",
    )
    parser.set_defaults(command=_check, tool="check")


@contextlib.contextmanager
def _blaming(activity: str) -> Iterator[None]:
    """Shorten an exception of the user's code to one line that says where it came from."""
    from .._internals.stacks import exception_stack
    from .._program.locate import user_place
    from ..checker.rules.unchecked import reason
    from ..report.text import short_path

    try:
        yield
    except (Exception, SystemExit) as error:
        if os.environ.get("JAXSAFE_TRACEBACK"):
            traceback.print_exc()
        place = user_place(exception_stack(error))
        where = f" at {short_path(place.file)}:{place.line}" if place else ""
        raise CannotRun(f"{activity} failed{where}: {reason(error)}") from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep the file's own prints, also those of C code, out of a report that a tool will parse."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _import(path: Path) -> ModuleType:
    """Import a file under its own name, so that its neighbours and relative imports work."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = dict.fromkeys(map(str, (path.parent, root, Path.cwd())))
    name = ".".join(part.replace(".", "_") for part in parts)
    if name in sys.modules:
        name += "_checked"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _split(target: str) -> tuple[str, str]:
    file, colon, name = target.rpartition(":")
    is_named = colon and name.isidentifier() and not os.path.isfile(target)
    return (file, name) if is_named else (target, "build")


def _load(file: str, name: str) -> tuple[Callable[..., Any], tuple[Any, ...], Callable[[], Any]]:
    """The function to examine, its arguments, and the function that made them."""
    if not os.path.isfile(file):
        raise CannotRun(f"there is no file {file}. Give the path of a Python file.")
    with _blaming(f"importing {file}"):
        module = _import(Path(os.path.abspath(file)))
    build = getattr(module, name, None)
    if not callable(build):
        raise CannotRun(
            f"{file} has no function {name}. Define one that returns (fn, args), "
            f"or name another as {file}:NAME."
        )
    with _blaming(f"calling {name}()"):
        built = build()
    match built:
        case (fn, tuple() | list() as args) if callable(fn):
            return fn, tuple(args), build
    raise CannotRun(
        f"{name}() must return (fn, args), a function and a tuple such as (x,), "
        f"but it returned {reprlib.repr(built)}."
    )


def _require_preview(arguments: argparse.Namespace) -> None:
    """Refuse a `--gpu` that cannot work before the user's file is run."""
    if arguments.gpu is None:
        return
    from .._preview.cards import card_for
    from .._preview.compiler import require_compiler

    if arguments.platform not in (None, "cuda"):
        raise CannotRun(f"--gpu compiles for cuda. Leave out --platform {arguments.platform}.")
    try:
        card_for(arguments.gpu)
        require_compiler()
    except (ValueError, OSError, PreviewError) as error:
        raise CannotRun(str(error)) from None


def _with_preview(
    report: Report, compiled: Callable[[], Preview], gpu: str, fallback: "Place"
) -> tuple[Report, Preview | None, CannotRun | None]:
    """The check's report with the preview's findings, or with the reason why there are none."""
    from ..checker.collector import Collector
    from ..checker.rules import unchecked

    if any(rule_named(finding.rule).prevents_compiling for finding in report.errors):
        note = f"It was not compiled for {gpu}. Repair the errors first."
        return dataclasses.replace(report, notes=(*report.notes, note)), None, None
    try:
        with _blaming(f"compiling for {gpu}"):
            preview = compiled()
    except CannotRun as failure:
        collector = Collector(Options(), fallback)
        collector.add(unchecked.not_compiled(str(failure)))
        findings = report.findings + collector.findings()
        return dataclasses.replace(report, findings=findings), None, failure
    # The check has found every callback, and says more about what both have found.
    known = {(finding.rule, finding.file, finding.line) for finding in report.findings}
    is_new = lambda f: f.rule != "host-callback" and (f.rule, f.file, f.line) not in known
    joined = dataclasses.replace(
        report,
        findings=(*report.findings, *filter(is_new, preview.report.findings)),
        notes=tuple(dict.fromkeys(report.notes + preview.report.notes)),
        suppressed=max(report.suppressed, preview.report.suppressed),
    )
    return joined, preview, None


def _check(arguments: argparse.Namespace) -> int:
    file, name = _split(arguments.target)
    with _stdout_to_stderr():
        _require_preview(arguments)
        fn, args, build = _load(file, name)
        from .._diagnose.diagnose import diagnose_with
        from .._preview.preview import preview_with
        from .._program.locate import fallback_place, owning
        from ..checker.check import check_with

        examine = diagnose_with if arguments.tool == "diagnose" else check_with

        settings = settings_for(arguments, file)  # only now, since the file may register a rule
        # A run without --gpu must not take the preview's entries in a baseline for stale ones.
        tool = "preview" if arguments.gpu else arguments.tool
        gate = Gate(settings, bool(arguments.write_baseline), (tool, file, f":{name}"))
        options = settings.options
        if settings.baseline:  # a known loop over elements must not keep the gradient unexamined
            most = dataclasses.replace(options.thresholds, max_differentiated_elements=sys.maxsize)
            options = dataclasses.replace(options, thresholds=most)
        with owning(settings.packages):
            place, wrt, gpu = fallback_place(fn, build), arguments.wrt, arguments.gpu
            with _blaming("checking the function"):
                report, preview, failure = examine(fn, args, wrt, options, place), None, None
            if gpu:
                compiled = lambda: preview_with(fn, args, gpu, wrt, options, place)
                report, preview, failure = _with_preview(report, compiled, gpu, place)
    report = gate.judged(report, has_finished=not gpu or preview is not None)
    output = arguments.output and opened_output(arguments.output, file, settings.baseline)
    with output or contextlib.nullcontext(sys.stdout) as stream:
        write_report(report, arguments.format, stream, preview, arguments.verbose)
    if failure:
        raise failure
    return gate.status(report)
