import enum

from ..._internals.stacks import Stack
from ..rule import Fault, Rule


class Cause(enum.Enum):
    """What changed between compilations. The value is part of a finding's `kind`."""

    SHAPE = "shape"
    WEAK_TYPE = "weak type"
    PLACEMENT = "placement"
    STRUCTURE = "structure"
    NUMBER = "static value"
    SETTING = "static setting"
    OBJECT = "object"
    FUNCTION = "function"
    ARGUMENT = "function argument"
    BODY = "body"
    UNKNOWN = "unknown"


_HINTS = {
    Cause.SHAPE: "Pad the arrays to one size, or to a few.",
    Cause.WEAK_TYPE: "Give the value a definite type at first, as in jnp.asarray(x, jnp.float32).",
    Cause.PLACEMENT: "Before the first call, put it where it will stay, with jax.device_put.",
    Cause.STRUCTURE: "Keep one structure: stack a growing list into an array of a fixed size.",
    Cause.NUMBER: "Pass what changes as an array, as in jnp.asarray(step), and not as a static "
    "argument or field.",
    Cause.SETTING: "Keep what changes out of the compiled function's arguments, or pass an array "
    "that stands for it.",
    Cause.OBJECT: "Make the object once and reuse it, or give its class __eq__ and __hash__, as a "
    "frozen dataclass has.",
    Cause.FUNCTION: "Make the function and its jit once, outside the loop, and pass what changes "
    "as an argument.",
    Cause.ARGUMENT: "Make it once, outside the loop, and reuse it: functions are equal only to "
    "themselves. A number that it captures, such as a learning rate, can be an array argument.",
    Cause.BODY: "Put jax.jit around the function that holds this line, or around its gradient, and "
    "make that jit once.",
    Cause.UNKNOWN: "Look for jax.clear_caches, a JAX setting or a static value's __hash__ that "
    "changes between calls. With jax_explain_cache_misses, JAX prints its own reason.",
}


def fault(function: str, cause: Cause, change: str, stack: Stack, count: int, cost: float) -> Fault:
    return Fault(
        rule=RULE,
        message=f"`{function}` is compiled again because {change}",
        hint=_HINTS[cause],
        stack=stack,
        count=count,
        cost=cost,
        kind=f"{function} {cause.value}",
    )


def at_line(stack: Stack, count: int, cost: float) -> Fault:
    """For the compilations that belong to no jitted function of the user's."""
    return Fault(
        rule=RULE,
        message="this line compiles new programs step after step",
        hint="An eager operation compiles for each new shape. Keep the shapes here fixed: pad or "
        "mask, collect results in a Python list, or do this part with NumPy.",
        stack=stack,
        count=count,
        cost=cost,
        kind="operations",
    )


RULE = Rule(
    "recompile",
    "warning",
    "The device sits idle while XLA compiles, each time anew.",
    summary="A function is compiled again and again.",
    failing="""
    for step in range(5):
        jax.jit(lambda x: x * step)(jnp.ones(64))
    """,
    fixed="""
    scale = jax.jit(lambda x, step: x * step)
    for step in range(5):
        scale(jnp.ones(64), step)
    """,
)
