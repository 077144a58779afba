from ...report.units import counted
from ..rule import Fault, Rule

_HINTS = {
    "scatter": "A GPU has no atomic write wider than 64 bits. Use a narrower type, or write the "
    "real and imaginary parts apart.",
}


def fault(operation: str, steps: int, launches: int) -> Fault:
    return Fault(
        rule=RULE,
        message=f"XLA turns this `{operation}` into a loop of {counted(steps, 'step')}, "
        f"with {launches:,} launches",
        hint=_HINTS.get(
            operation.partition("-")[0],
            "Try a narrower type or another way to write it, and preview that.",
        ),
        count=steps,
        kind=operation,
    )


RULE = Rule(
    "serial-op",
    "warning",
    "Each step launches kernels of its own, one after another, and leaves the card almost idle.",
    is_advisory=True,
    summary="XLA turns one operation into a long loop.",
    failing="""
    def f(values, cells):
        return jnp.zeros(4096, values.dtype).at[cells].set(values)

    cells = jax.ShapeDtypeStruct((2000,), "int32")
    with jax.enable_x64():
        report = jaxsafe.preview(f, jax.ShapeDtypeStruct((2000,), "complex128"), cells).report
    """,
    fixed="""
    def f(values, cells):
        write = lambda part: jnp.zeros(4096, part.dtype).at[cells].set(part)
        return jax.lax.complex(write(values.real), write(values.imag))

    cells = jax.ShapeDtypeStruct((2000,), "int32")
    with jax.enable_x64():
        report = jaxsafe.preview(f, jax.ShapeDtypeStruct((2000,), "complex128"), cells).report
    """,
)
