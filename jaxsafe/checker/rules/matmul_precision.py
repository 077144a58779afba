import math

from ..._program.ir import Op
from ..rule import Fault, Rule


def fault(op: Op, change: float, is_gradient: bool) -> Fault:
    what = "the gradient" if is_gradient else "the value"
    effect = f"moves {what} by {change:.0%}" if math.isfinite(change) else f"makes {what} NaN"
    return Fault(
        rule=RULE,
        message=f"in an emulation, TF32 {effect}, and this product matters most",
        hint='Pass precision="highest" to it, as in jnp.matmul(a, b, precision="highest"), or put '
        'it in `with jax.default_matmul_precision("highest"):`.',
        op=op,
    )


RULE = Rule(
    "matmul-precision",
    "warning",
    "By default, a recent NVIDIA GPU rounds the operands of a float32 product to 10 bits.",
    is_advisory=True,
    summary="TF32 changes the value or the gradient by much.",
    failing="""
    def f(x):
        return jnp.diff(x @ x.T)

    report = jaxsafe.diagnose(f, 1000 + jnp.arange(16.0).reshape(4, 4) / 9)
    """,
    fixed="""
    def f(x):
        return jnp.diff(jnp.matmul(x, x.T, precision="highest"))

    report = jaxsafe.diagnose(f, 1000 + jnp.arange(16.0).reshape(4, 4) / 9)
    """,
)
