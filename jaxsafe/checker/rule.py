"""What a rule is, and what it emits."""

import dataclasses
from collections.abc import Callable, Iterable

from .._internals.stacks import Stack
from .._program.ir import Op, Program
from .._program.locate import is_framework
from .._program.loops import is_loop
from .._program.rule_results import computes_result
from ..report import Location, Severity
from .rules import register
from .thresholds import Thresholds

__all__ = ["Fault", "Rule", "register"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fault:
    """One occurrence of a rule. The faults of one rule and `kind` on one line make one finding.

    Attributes:
        rule: The rule.
        message: What happens.
        hint: What to write instead.
        op: The operation at fault, if it is in a program.
        stack: Where it is, if not at `op`.
        count: How many callbacks, elements, steps or reads it stands for.
        kind: Keeps different faults of one rule on one line apart. Baselines store it, so it
            holds no line number or size.
        cost: About how many seconds it loses, or 0 if that is not known. It only ranks findings.
        severity: Its own, if not the rule's.
        runs: How often it runs, if not as the operations around `op` say.
        is_transposed: Whether it is in the backward pass, if `op` and `stack` do not show that.
        scopes: The named scopes around it, if not those of `op`.
        allowed: The rules that were exempted where it happened, if that was not here and now.
        exempted_as: The rule whose exemptions cover it, if not its own.
        is_jaxsafes_own: Whether it is a failure of jaxsafe, which must not stop the program.
        also_at: Other lines that belong to the finding.
    """

    rule: "Rule"
    message: str
    hint: str
    op: Op | None = None
    stack: Stack | None = None
    count: int = 1
    kind: str = ""
    cost: float = 0.0
    severity: Severity | None = None
    runs: str | None = None
    is_transposed: bool = False
    scopes: tuple[str, ...] = ()
    allowed: frozenset[str] | None = None
    exempted_as: str | None = None
    is_jaxsafes_own: bool = False
    also_at: tuple[Location, ...] = ()

    @property
    def where(self) -> Stack:
        return self.stack or (self.op.stack if self.op else Stack())

    @property
    def named_scopes(self) -> tuple[str, ...]:
        return tuple(self.op.scopes) if self.op else self.scopes

    @property
    def frequency(self) -> str:
        if self.runs:
            return self.runs
        around = list(self.op.lineage())[1:] if self.op else []
        if any(map(is_loop, around)):
            return "per loop step"
        return "only in one branch" if any(len(op.bodies) > 1 for op in around) else "once"

    @property
    def is_from_differentiation(self) -> bool:
        if self.is_transposed or (self.op and self.op.is_transposed):
            return True
        in_rule = self.where.frames[: self.where.in_rule]
        rule = next((frame for frame in reversed(in_rule) if not is_framework(frame)), None)
        return bool(in_rule) and not (rule and computes_result(rule))

    def detached(self) -> "Fault":
        """The same fault, without keeping its program alive."""
        return dataclasses.replace(
            self,
            op=None,
            stack=self.where,
            runs=self.frequency,
            scopes=self.named_scopes,
            is_transposed=self.is_from_differentiation,
        )


@dataclasses.dataclass(frozen=True)
class Rule:
    """A kind of fault, with all that the tools need to know about it.

    Attributes:
        name: Lower-case words joined by hyphens.
        severity: That of its findings, unless a fault or a setting says otherwise.
        why: Why it matters on an accelerator.
        find: Gives its faults in a program; `None` if they show in an exception or at run time.
        summary: What it reports, in one sentence.
        failing: Code that it reports, for `jaxsafe rule`.
        fixed: The same code, repaired.
        is_about_source: Whether it judges how Python was written. The guard does not apply such a
            rule to JAX's own eager operations, which no user can rewrite.
        is_advisory: Whether it is left out of `check`, `jit` and the guard's strict modes unless
            it is selected.
        is_profiled: Whether a profile applies it, although it is advisory.
        tests_may_have: Whether a test may commit it eagerly, to look at its own results.
        prevents_compiling: Whether a program with such an error fails to compile, or takes very
            long to, so that `check --gpu` does not try.
    """

    name: str
    severity: Severity
    why: str
    find: Callable[[Program, Thresholds], Iterable[Fault]] | None = None
    _: dataclasses.KW_ONLY
    summary: str = ""
    failing: str = ""
    fixed: str = ""
    is_about_source: bool = False
    is_advisory: bool = False
    is_profiled: bool = False
    tests_may_have: bool = False
    prevents_compiling: bool = False
