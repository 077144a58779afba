from collections.abc import Iterator

from ..._internals.stacks import Stack
from ..._program.element_loops import ElementLoop, element_loops
from ..._program.ir import Op, Program
from ..rule import Fault, Rule
from ..thresholds import Thresholds


def faulty_loops(program: Program, thresholds: Thresholds) -> Iterator[tuple[ElementLoop, int]]:
    """Each loop over elements that is a fault, with their number."""
    loops = element_loops(program)
    written = {loop.ops[0].stack.frames[:1] for loop in loops if not loop.is_derived}
    for loop in loops:
        # Report transposed reads only if the forward reads were removed as dead code. What they
        # were for is then unknown, so they get the higher threshold that coefficients have.
        if loop.is_derived and loop.ops[0].stack.frames[:1] in written:
            continue
        least, doubtful = thresholds.scalar_elements, thresholds.unrolled_steps
        if elements := loop.expression.visited(max(least, doubtful * loop.is_derived), doubtful):
            yield loop, elements


def fault(
    is_write: bool,
    shape: tuple[int, ...],
    count: int,
    op: Op | None = None,
    stack: Stack | None = None,
) -> Fault:
    verb, fix = ("reads", "x[indices]") if not is_write else ("writes", "x.at[indices].set")
    return Fault(
        rule=RULE,
        message=f"Python {verb} an array of shape {shape} one element at a time",
        hint=f"Work on the whole array: jnp.sum for sum, jax.vmap for a loop, {fix} for many "
        "elements at once, and lax.scan where each step needs the last.",
        count=count,
        op=op,
        stack=stack,
    )


def find(program: Program, thresholds: Thresholds) -> Iterator[Fault]:
    for loop, elements in faulty_loops(program, thresholds):
        yield fault(loop.is_write, loop.shape, elements, op=loop.ops[0])


RULE = Rule(
    "scalar-indexing",
    "error",
    "Each element becomes operations of its own, so compile time and run time grow with the array.",
    find,
    is_about_source=True,
    tests_may_have=True,
    prevents_compiling=True,
    summary="Python indexes an array one element at a time.",
    failing="""
    def f(x):
        return sum(x[i] ** 2 for i in range(len(x)))

    report = jaxsafe.check(f, jnp.ones(64))
    """,
    fixed="""
    def f(x):
        return jnp.sum(x**2)

    report = jaxsafe.check(f, jnp.ones(64))
    """,
)
