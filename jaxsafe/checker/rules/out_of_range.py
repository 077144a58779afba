from ..._program.ir import Op
from ..rule import Fault, Rule


def fault(op: Op, what: str, is_write: bool, effect: str, when: str) -> Fault:
    return Fault(
        rule=RULE,
        message=f"{what}{when}, so the {'write' if is_write else 'read'} is {effect}",
        hint='Correct the index. If it marks padding, say so: .at[i].get(mode="fill", '
        'fill_value=0), or mode="drop" for a write.',
        op=op,
        kind="write" if is_write else "read",
    )


RULE = Rule(
    "out-of-range",
    "error",
    "A compiled program cannot raise, so it carries on with the wrong element, and no gradient.",
    is_advisory=True,
    summary="An index is silently clamped, or its write is dropped.",
    failing="""
    def f(q, action):  # actions count from 1
        return q[action]

    report = jaxsafe.diagnose(f, jnp.arange(3.0), jnp.array(3))
    """,
    fixed="""
    def f(q, action):  # actions count from 1
        return q[action - 1]

    report = jaxsafe.diagnose(f, jnp.arange(3.0), jnp.array(3))
    """,
)
