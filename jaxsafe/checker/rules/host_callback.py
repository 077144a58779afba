from collections.abc import Iterator

from ..._internals import names
from ..._internals.calls import Enclosure
from ..._internals.error_checks import is_error_if
from ..._program.ir import Op, Program
from ..._program.locate import beneath_user
from ..rule import Fault, Rule
from ..thresholds import Thresholds

ON_FAILURE = "only on failure"
_LOGGING = (
    "Return the value from the compiled function and show it outside. If the call is deliberate, "
    'put it in `with jaxsafe.allow("host-callback"):`.'
)
_COMPUTING = (
    "Write the computation with jax.numpy or jax.lax, or do it before the compiled function and "
    "pass the result in."
)
_CHECKING = (
    "Wrap the function in jaxsafe.nan_on_error, which does the check on the device and gives NaN "
    "if it fails. A library's throw=False may leave some of its checks in."
)


def is_error_check(op: Op) -> bool:
    """Whether `op` is a part of `eqx.error_if`."""
    return any(map(is_error_if, op.stack.frames[:1]))


def _describe(op: Op) -> tuple[str, str]:
    if is_error_check(op):
        return "eqx.error_if", _CHECKING
    if op.stack.is_breakpoint:
        return "jax.debug.breakpoint", "Remove the breakpoint."
    hint = _LOGGING if op.name.startswith(("debug", "io")) else _COMPUTING
    if beneath_user(op.stack) and hint is _LOGGING:
        hint = "Turn off the library's option that asks for it, such as verbose or a progress bar."
    return names.CALLBACK_PRIMITIVES.get(op.name, f"the lowering of `{op.name}`"), hint


def _continues_a_check(op: Op) -> bool:
    """`error_if` chains two callbacks in one branch, and is still one check."""
    before = (value.producer for value in op.inputs)
    return is_error_check(op) and any(b and b.parent is op.parent and _calls(b) for b in before)


def _calls(op: Op) -> bool:
    if op.outcome and op.outcome.calls_host:
        return True
    if op.name not in names.CALLBACK_PRIMITIVES:
        return False
    # An enclosure's body is listed as it was written only if the program has references. Lowering
    # replaces its checks, and reports any callback that is left.
    is_enclosed = any(outer.eqn.primitive in Enclosure.lowerings for outer in op.lineage())
    return not (is_error_check(op) and is_enclosed)


def _fault(through: str, hint: str, op: Op | None) -> Fault:
    return Fault(
        rule=RULE,
        message=f"the compiled program calls Python through {through}",
        hint=hint,
        op=op,
        kind=through,
        runs=ON_FAILURE if op and is_error_check(op) else None,
    )


def find(program: Program, thresholds: Thresholds) -> Iterator[Fault]:
    for op in program.ops:
        if _calls(op) and not _continues_a_check(op):
            yield _fault(*_describe(op), op)
    for outcome in program.unplaced:
        if outcome.calls_host:
            yield _fault(f"the lowering of `{outcome.name}`", _COMPUTING, None)


RULE = Rule(
    "host-callback",
    "error",
    "The device stops while Python runs, and a program that holds a callback cannot be exported.",
    find,
    summary="The compiled program calls Python.",
    failing="""
    def f(x):
        return jax.pure_callback(np.sin, x, x)

    report = jaxsafe.check(f, jnp.ones(64), wrt=None)
    """,
    fixed="""
    def f(x):
        return jnp.sin(x)

    report = jaxsafe.check(f, jnp.ones(64), wrt=None)
    """,
)
