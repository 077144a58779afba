"""The plugin's flags, ini options and marker, and the settings that they come to."""

import dataclasses
from typing import TYPE_CHECKING, Any

import pytest

from ..report.formats import FORMATS

if TYPE_CHECKING:
    from ..checker.baseline import Baseline
    from ..checker.settings import Settings

_SWITCHES = {
    "report": "guard each test and list the findings at the end, but fail none",
    "strict": "guard each test, and fail on warnings too",
    "transfer_guard": "guard each test, with jax_transfer_guard set to disallow",
}
_FILES = {
    "baseline": "guard each test, and fail only on findings that are not in FILE",
    "write_baseline": "guard each test, fail none, and record the findings in FILE",
    "output": "guard each test, and write the findings to FILE",
}
_RULES = {"ignore": "rules to skip", "select": "advisory rules to add"}


@dataclasses.dataclass
class Resolved:
    settings: "Settings"
    baseline: "Baseline | None"


_RESOLVED = pytest.StashKey[Resolved]()


def add_options(parser: pytest.Parser) -> None:
    group, flag = parser.getgroup("jaxsafe"), lambda name: f"--jaxsafe-{name.replace('_', '-')}"
    group.addoption("--jaxsafe", action="store_true", help="fail a test that leaves the device")
    parser.addini("jaxsafe", "as --jaxsafe", type="bool")
    for name, meaning in _SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=meaning)
        parser.addini(f"jaxsafe_{name}", f"as {flag(name)}", type="bool")
    for name, meaning in _FILES.items():
        group.addoption(flag(name), metavar="FILE", help=meaning)
    for name, meaning in _RULES.items():
        group.addoption(flag(name), metavar="RULE[,RULE]", help=meaning)
    group.addoption(
        "--jaxsafe-format", choices=FORMATS, help="of the summary, or of the output file"
    )
    parser.addini("jaxsafe_ignore", "as --jaxsafe-ignore", type="args")
    parser.addini("jaxsafe_platform", "the platform to examine programs for; cuda by default")


def is_set(config: pytest.Config, name: str) -> bool:
    return config.getoption(name) or config.getini(name)


def is_on(config: pytest.Config) -> bool:
    switches = ("jaxsafe", *(f"jaxsafe_{name}" for name in _SWITCHES))
    has_file = any(config.getoption(f"jaxsafe_{name}") for name in _FILES)
    return has_file or any(is_set(config, name) for name in switches)


def is_gate(config: pytest.Config) -> bool:
    """Whether findings fail tests."""
    return not (is_set(config, "jaxsafe_report") or config.getoption("jaxsafe_write_baseline"))


def _names(*given: str | None) -> list[str] | None:
    texts = [text for text in given if text is not None]
    return " ".join(texts).replace(",", " ").split() if texts else None


def resolved(config: pytest.Config) -> Resolved:
    """`[tool.jaxsafe]`, under the ini options and the flags."""
    from ..checker import settings
    from ..checker.baseline import Baseline

    if _RESOLVED in config.stash:
        return config.stash[_RESOLVED]
    option = lambda name: config.getoption(f"jaxsafe_{name}")
    path = option("write_baseline") or option("baseline")
    try:
        found = settings.load(config.rootpath, config.invocation_params.dir).overridden(
            platform=config.getini("jaxsafe_platform"),
            ignore=_names(option("ignore"), *config.getini("jaxsafe_ignore")),
            select=_names(option("select")),
            strict=is_set(config, "jaxsafe_strict") or None,
            baseline=path and str(config.invocation_params.dir / path),
        )
        is_new = bool(option("write_baseline"))
        file = found.baseline
        baseline = Baseline.open(file, found.root, may_be_new=is_new) if file else None
    except settings.SettingsError as error:
        pytest.exit(f"jaxsafe: {error}", returncode=2)
    except ValueError as error:
        raise pytest.UsageError(f"jaxsafe: {error}") from None
    return config.stash.setdefault(_RESOLVED, Resolved(found, baseline))


def marked(*enabled: bool, **options: Any) -> tuple[bool, frozenset[str]]:
    """Whether a marker guards its test, and the rules that it exempts."""
    from ..checker.rules import exemptions

    given = [*enabled, *([options.pop("enabled")] if "enabled" in options else [])]
    ignore = options.pop("ignore", ())
    if options or len(given) > 1 or not all(isinstance(value, bool) for value in given):
        raise TypeError(
            f"The jaxsafe marker got {[*given, *options]}. "
            "Write jaxsafe, jaxsafe(False) or jaxsafe(ignore=[...])."
        )
    return all(given), exemptions(ignore)
