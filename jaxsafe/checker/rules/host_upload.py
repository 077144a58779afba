from ..._internals.stacks import Stack
from ...report.units import counted, size
from .. import costs
from ..rule import Fault, Rule


def fault(shapes: list[tuple[int, ...]], nbytes: int, calls: int, stack: Stack) -> Fault:
    what = f"{len(shapes):,} NumPy arrays are"
    if len(shapes) == 1:
        what = f"NumPy array of shape {shapes[0]} is"
    return Fault(
        rule=RULE,
        message=f"the same {what} uploaded on each call ({size(nbytes)} a time)",
        hint="Call jax.device_put on it once, before the loop, and use the result here.",
        stack=stack,
        count=calls,
        runs=f"on {counted(calls, 'call')}",
        cost=calls * nbytes * costs.UPLOADED_BYTE,
    )


RULE = Rule(
    "host-upload",
    "warning",
    "The data crosses the bus to the device every time, which can take longer than the step.",
    is_advisory=True,
    is_profiled=True,
    summary="The same large host array is uploaded call after call.",
    failing="""
    weights, total = np.ones((1024, 1024), "float32"), jax.jit(lambda w: w.sum())
    for _ in range(10):
        total(weights)
    """,
    fixed="""
    weights, total = np.ones((1024, 1024), "float32"), jax.jit(lambda w: w.sum())
    weights = jax.device_put(weights)
    for _ in range(10):
        total(weights)
    """,
)
