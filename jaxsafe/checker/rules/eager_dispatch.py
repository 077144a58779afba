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
    is_profiled=True,
    summary="A line launches many operations one by one, step after step.",
    failing="""
    params, step = [jnp.ones(8)] * 30, jax.jit(lambda params: params)
    for _ in range(10):
        params = jax.tree.map(lambda p: p - p * p, step(params))
    """,
    fixed="""
    params = [jnp.ones(8)] * 30
    step = jax.jit(lambda params: jax.tree.map(lambda p: p - p * p, params))
    for _ in range(10):
        params = step(params)
    """,
)
