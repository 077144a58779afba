"""`pytest --jaxsafe`. Until it is asked for, it does nothing and does not import JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .report import Report
from .report.finding import combined

if TYPE_CHECKING:
    from .checker.options import Options

_REPORT = pytest.StashKey[Report]()
_TEST_FILES = pytest.StashKey[set[str]]()
_SWITCHES = {
    "report": "guard each test and list the findings at the end, but fail none",
    "strict": "guard each test, and fail on warnings too",
    "transfer_guard": "guard each test, with jax_transfer_guard set to disallow",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("jaxsafe")
    group.addoption("--jaxsafe", action="store_true", help="fail a test that leaves the device")
    parser.addini("jaxsafe", "as --jaxsafe", type="bool")
    for name, meaning in _SWITCHES.items():
        flag = f"--jaxsafe-{name.replace('_', '-')}"
        group.addoption(flag, action="store_true", help=meaning)
        parser.addini(f"jaxsafe_{name}", f"as {flag}", type="bool")
    group.addoption("--jaxsafe-ignore", default="", metavar="RULE[,RULE]", help="rules to skip")
    parser.addini("jaxsafe_ignore", "as --jaxsafe-ignore", type="args")
    parser.addini("jaxsafe_platform", "the platform to examine programs for", default="cuda")


def _is_set(config: pytest.Config, name: str) -> bool:
    return config.getoption(name) or config.getini(name)


def _is_on(config: pytest.Config) -> bool:
    return any(_is_set(config, name) for name in ("jaxsafe", *(f"jaxsafe_{s}" for s in _SWITCHES)))


def _options(config: pytest.Config) -> "Options":
    from .checker.options import Options

    names = " ".join([config.getoption("jaxsafe_ignore"), *config.getini("jaxsafe_ignore")])
    try:
        ignore = names.replace(",", " ").split()
        return Options.validated(config.getini("jaxsafe_platform"), ignore, None)
    except ValueError as error:
        raise pytest.UsageError(f"jaxsafe: {error}") from None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "jaxsafe(enabled=True, *, ignore=()): guard this test, or exempt it from rules"
    )
    config.stash[_TEST_FILES] = set()
    if _is_on(config):
        _options(config)


def pytest_itemcollected(item: pytest.Item) -> None:
    item.config.stash[_TEST_FILES].add(str(item.path))


@functools.cache
def _own_packages(root: Path) -> tuple[str, ...]:
    from .checker.project import own_packages

    return own_packages(root)


def _marked(*enabled: bool, **options: Any) -> tuple[bool, frozenset[str]]:
    from .checker.rules import exemptions

    given = [*enabled, *([options.pop("enabled")] if "enabled" in options else [])]
    ignore = options.pop("ignore", ())
    if options or len(given) > 1 or not all(isinstance(value, bool) for value in given):
        raise TypeError(
            f"The jaxsafe marker got {[*given, *options]}. "
            "Write jaxsafe, jaxsafe(False) or jaxsafe(ignore=[...])."
        )
    return all(given), exemptions(ignore)


@contextlib.contextmanager
def _transfers_disallowed() -> Iterator[None]:
    import jax

    before = {k: v for k, v in jax.config.values.items() if k.startswith("jax_transfer_guard")}
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        yield
    finally:
        for name in sorted(before):  # the general one first, since it sets the others
            jax.config.update(name, before[name])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    config = item.config
    marks = [_marked(*mark.args, **mark.kwargs) for mark in item.iter_markers("jaxsafe")]
    if not (marks[0][0] if marks else _is_on(config)):
        return (yield)
    from ._guard.assertions import is_a_tests_own
    from ._guard.guard import Guard
    from ._program.locate import owning

    options = _options(config).also_ignoring(frozenset().union(*(rules for _, rules in marks)))
    excuse = functools.partial(is_a_tests_own, config.stash[_TEST_FILES])
    # An async test may run in a context that was copied before this one was entered.
    guard = Guard("record", options, excuse, scope="thread")
    with contextlib.ExitStack() as stack:
        stack.enter_context(owning(_own_packages(config.rootpath)))
        if _is_set(config, "jaxsafe_transfer_guard"):
            stack.enter_context(_transfers_disallowed())
        try:
            with guard:
                yield
        finally:
            report = item.stash[_REPORT] = dataclasses.replace(guard.report, subject=item.name)
    is_failure = report.errors or (report.warnings and _is_set(config, "jaxsafe_strict"))
    if is_failure and not _is_set(config, "jaxsafe_report"):
        del item.stash[_REPORT]  # the failure shows it
        pytest.fail(str(report), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    found = item.stash.get(_REPORT, None)
    if call.when == "call" and found is not None and (found.errors or found.warnings):
        vars(result)["jaxsafe_findings"] = found.to_json()  # as text, to cross xdist's processes
    return result


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    results = (result for group in terminalreporter.stats.values() for result in group)
    found = [vars(r)["jaxsafe_findings"] for r in results if hasattr(r, "jaxsafe_findings")]
    if not found and not _is_set(config, "jaxsafe_report"):
        return

    reports = map(Report.from_json, found)
    findings = (finding for report in reports for finding in report.errors + report.warnings)
    subject = f"{len(found)} test{'s' * (len(found) > 1)}" if found else "the guarded tests"
    terminalreporter.section("jaxsafe")
    terminalreporter.write_line(str(Report(combined(findings), subject)))
