from ..._program.ir import Op
from ..rule import Fault, Rule


def collision(op: Op, place: tuple[int, ...], writes: int, is_promised: bool, when: str) -> Fault:
    if is_promised:
        message = f"unique_indices is promised, but element {place} is written {writes:,} times"
        hint = "Leave out unique_indices=True."
    else:
        message = f"element {place} is set {writes:,} times, to different values"
        hint = "Say how they combine, with .add, .max or .min, or keep one update for each place."
    kind = "unique_indices" if is_promised else "set"
    return Fault(rule=RULE, message=message + when, hint=hint, op=op, kind=kind)


def disorder(op: Op, before: int, after: int, when: str) -> Fault:
    return Fault(
        rule=RULE,
        message=f"indices_are_sorted is promised, but {after:,} comes after {before:,}{when}",
        hint="Leave out indices_are_sorted=True, or sort the indices.",
        op=op,
        kind="indices_are_sorted",
    )


RULE = Rule(
    "racy-scatter",
    "error",
    "A CPU writes in order and gets the same result each time. A GPU need not.",
    is_advisory=True,
    summary="The result depends on the order of a GPU's writes.",
    failing="""
    def f(heights, cells):
        return jnp.zeros(2).at[cells].set(heights)

    report = jaxsafe.diagnose(f, jnp.arange(3.0), jnp.array([0, 1, 1]))
    """,
    fixed="""
    def f(heights, cells):
        return jnp.zeros(2).at[cells].max(heights)

    report = jaxsafe.diagnose(f, jnp.arange(3.0), jnp.array([0, 1, 1]))
    """,
)
