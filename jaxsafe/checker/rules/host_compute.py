from collections.abc import Iterator

from ..._internals import lowering
from ..._program.ir import Op, Program
from ..rule import Fault, Rule
from ..thresholds import Thresholds

_HINTS = {
    "geqp3": "Leave out pivoting=True if the matrix has full rank, or use jnp.linalg.svd to find "
    "its rank. Both run on the device.",
    "eig": "Use eigh for a symmetric matrix. Otherwise ask for right eigenvectors only, and leave "
    "`implementation` unset: NVIDIA's cuSOLVER then runs it on the device.",
}


def _runs_on_host(op: Op, platform: str) -> bool:
    if op.name == "eig" and platform == "cuda":
        # JAX asks the installed cuSOLVER, so its lowering here says nothing of a real card's.
        implementation = getattr(op.params["implementation"], "name", None)
        is_default_on_host = implementation is None and op.params["compute_left_eigenvectors"]
        return is_default_on_host or implementation in ("LAPACK", "MAGMA")
    return bool(op.outcome and op.outcome.uses_host_lapack)


def find(program: Program, thresholds: Thresholds) -> Iterator[Fault]:
    if program.platform == "cpu":
        return
    for op in program.ops:
        if _runs_on_host(op, program.platform):
            yield Fault(
                rule=RULE,
                message=f"JAX runs `{op.name}` in the host's LAPACK, and blocks the stream for it",
                hint=_HINTS.get(op.name, "Compute it beforehand, and pass the result in."),
                op=op,
                kind=op.name,
            )
        elif lowering.is_offloaded(op.eqn) and not (
            op.parent and lowering.is_offloaded(op.parent.eqn)
        ):
            yield Fault(
                rule=RULE,
                message="this is offloaded to the host, as the program asks",
                hint="None is needed if the memory that it saves is worth the transfers.",
                op=op,
                kind="offloading",
                severity="note",
            )


RULE = Rule(
    "host-compute",
    "warning",
    "The operands are copied to the host and back, and the device waits meanwhile.",
    find,
    summary="JAX runs an operation on the host's CPU.",
    failing="""
    def f(a):
        q, r, order = jax.scipy.linalg.qr(a, pivoting=True)
        return jnp.abs(jnp.prod(jnp.diag(r)))

    report = jaxsafe.check(f, jnp.eye(4) + 1, wrt=None)
    """,
    fixed="""
    def f(a):
        q, r = jax.scipy.linalg.qr(a)
        return jnp.abs(jnp.prod(jnp.diag(r)))

    report = jaxsafe.check(f, jnp.eye(4) + 1, wrt=None)
    """,
)
