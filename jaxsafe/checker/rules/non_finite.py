from ..._program.ir import Op
from ..rule import Fault, Rule

_SAFE_INPUT = (
    "jnp.where discards this value, but its gradient is still multiplied by it. Make the input "
    "safe first, with a second where: f(jnp.where(keep, x, 1)), inside the outer one."
)
HINTS = {
    "root at zero": "A root, a norm or a power below 1 has no derivative at zero. Add a small "
    "constant under the root, as in jnp.sqrt(jnp.sum(x**2) + 1e-12), or use optax.safe_norm.",
    "discarded branch": _SAFE_INPUT,
    "overflow in a discarded branch": "It overflows. If a jnp.where discards it, make its input "
    "safe with a second where. For a sigmoid or a softplus, use jax.nn's.",
    "log of softmax": "The probability has underflowed to 0. Use jax.nn.log_softmax or "
    "jax.nn.log_sigmoid on the logits.",
    "masked data": "Masking the result does not mask its gradient. Replace the bad entries before "
    "any arithmetic, as in jnp.where(mask, data, 0).",
    "equal singular values": "The derivative of singular vectors or eigenvectors divides by the "
    "gaps between the values, and two are equal. Use only the values (compute_uv=False, eigvalsh), "
    "or separate them with a small perturbation.",
    "singular": "The matrix is singular, or not positive definite. Add a small multiple of the "
    "identity, or compute it in float64.",
    "overflow": "It overflows its type. Stay in logarithms (logsumexp, log_softmax, softplus), "
    "rescale or clip the input, or use a wider type. In training, lower the learning rate.",
    "domain": "The input is outside the function's domain. Clip it, or parametrise it so that it "
    "stays inside, as softplus keeps it positive.",
    "division": "The divisor is 0. Add a small constant to it, or replace it where it is 0.",
    "constant": "This constant reaches a result. For a mask, use jnp.finfo(dtype).min in place of "
    "-inf, or make sure that no row is wholly masked.",
    "index": "Keep the ids within the table, or enlarge it.",
    "input": "Find where it was made, or replace those entries with jnp.where or jnp.nan_to_num.",
    "other": "Look at this operation's inputs.",
}


def fault(message: str, hint: str, op: Op | None, kind: str) -> Fault:
    return Fault(rule=RULE, message=message, hint=hint, op=op, kind=kind)


RULE = Rule(
    "non-finite",
    "error",
    "One optimiser step with such a value ruins the parameters.",
    is_advisory=True,
    summary="A NaN or an infinity reaches a result or a gradient.",
    failing="""
    def f(x):
        return jnp.sqrt(jnp.sum(x**2))

    report = jaxsafe.diagnose(f, jnp.zeros(3))
    """,
    fixed="""
    def f(x):
        return jnp.sqrt(jnp.sum(x**2) + 1e-30)

    report = jaxsafe.diagnose(f, jnp.zeros(3))
    """,
)
