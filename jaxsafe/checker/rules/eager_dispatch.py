from ..._internals.stacks import Stack
from ...report.units import counted
from .. import costs
from ..rule import Fault, Rule


def fault(operations: int, times: int, stack: Stack) -> Fault:
    return Fault(
        rule=RULE,
        message=f"this line launches {round(operations / times):,} operations one by one",
        hint="Move it into the compiled step, or put jax.jit around the function that it calls.",
        stack=stack,
        count=times,
        runs=counted(times, "time"),
        cost=operations * costs.EAGER_OPERATION,
    )


RULE = Rule(
    "eager-dispatch",
    "warning",
    "Python takes longer to launch each small operation than the device takes to run it.",
    is_advisory=True,
)
