"""The registry of rules. A built-in rule is a module here, named after it, that defines `RULE`."""

import difflib
import importlib
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ...report import Severity

if TYPE_CHECKING:
    from ..rule import Rule

# Read off the files' text, so that options can be validated before JAX is imported.
NAMES = tuple(
    file.stem.replace("_", "-")
    for file in sorted(Path(__file__).parent.glob("*.py"))
    if re.search(rb"(?m)^RULE\b", file.read_bytes())
)
_registered: dict[str, "Rule"] = {}


def register(rule: "Rule") -> "Rule":
    """Add a rule to those that `check`, `jit`, the guard and the commands apply.

    ```python
    from jaxsafe.checker.rule import Rule, register

    register(Rule("my-rule", "note", "It finds nothing.", lambda program, thresholds: []))
    assert jaxsafe.check(jnp.sin, 1.0, ignore="my-rule").ok
    ```

    Args:
        rule: The rule. It replaces one that was registered under the same name.

    Returns:
        `rule`.

    Raises:
        TypeError: If it is not a `Rule`.
        ValueError: If its name is malformed or is a built-in rule's, or its severity is unknown.
    """
    from ..rule import Rule

    if not isinstance(rule, Rule):
        raise TypeError(f"register takes a jaxsafe.checker.rule.Rule, but got {rule!r:.80}.")
    if rule.name in NAMES or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", rule.name):
        raise ValueError(
            f"A rule cannot be named {rule.name!r}. Use lower-case words joined by hyphens, "
            "and not the name of a built-in rule."
        )
    if rule.severity not in typing.get_args(Severity):
        raise ValueError(f"Unknown severity {rule.severity!r}. Use error, warning or note.")
    _registered[rule.name] = rule
    return rule


def rule_names() -> tuple[str, ...]:
    return (*NAMES, *_registered)


def rule_named(name: str) -> "Rule":
    module = f"{__name__}.{name.replace('-', '_')}"
    return _registered.get(name) or importlib.import_module(module).RULE


def all_rules() -> list["Rule"]:
    return list(map(rule_named, rule_names()))


def exemptable() -> frozenset[str]:
    return frozenset(rule_names()) - {"unchecked"}


def suggestion(name: str, names: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest of `names`; or nothing."""
    nearest = difflib.get_close_matches(name.lower().replace("_", "-"), sorted(names), 1, 0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def known(names: str | Iterable[str]) -> frozenset[str]:
    """Validate the names of rules."""
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in names:
        if not isinstance(name, str) or name not in rule_names():
            raise ValueError(
                f"Unknown rule {name!r}.{suggestion(str(name), rule_names())} "
                f"The rules are: {', '.join(rule_names())}."
            )
    return frozenset(names)


def exemptions(names: str | Iterable[str]) -> frozenset[str]:
    """Validate the names of rules that a user wants exempted."""
    if "unchecked" in (rules := known(names)):
        raise ValueError(
            "'unchecked' cannot be exempted: what was not examined is never reported as safe. "
            "Follow the finding's fix; for a gradient that you never take, pass wrt=None."
        )
    return rules
