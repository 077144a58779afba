"""Apply the rules to a program. They only emit faults; the collector decides what is reported."""

import dataclasses

from .._internals.jaxprs import Jaxpr
from .._program.build import build
from .._program.ir import Program
from .options import Options
from .rule import Fault, Rule
from .rules import all_rules, unchecked


def rules_for(options: Options) -> tuple[Rule, ...]:
    """The rules that read programs, less those that are turned off or not selected."""
    wanted = (r for r in all_rules() if not r.is_advisory or r.name in options.select)
    return tuple(rule for rule in wanted if rule.find and rule.name not in options.ignore)


def apply_rules(program: Program, options: Options) -> list[Fault]:
    faults: list[Fault] = []
    for rule in rules_for(options):
        assert rule.find is not None
        try:
            for fault in rule.find(program, options.thresholds):
                is_own = fault.rule.name == rule.name
                faults.append(
                    fault if is_own else dataclasses.replace(fault, exempted_as=rule.name)
                )
        except Exception as error:
            faults.append(unchecked.own_failure(f"applying the rule {rule.name}", error))
    return faults


def examine(jaxpr: Jaxpr, options: Options) -> tuple[Program | None, list[Fault]]:
    """A closed jaxpr as a program, unless jaxsafe fails to read it; and its faults."""
    try:
        program = build(jaxpr, options.platform)
    except Exception as error:
        return None, [unchecked.own_failure("reading the program", error)]
    return program, apply_rules(program, options)
