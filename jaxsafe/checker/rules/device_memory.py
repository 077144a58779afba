import math

from ...report.preview import PeakBytes
from ...report.units import size
from ..rule import Fault, Rule

_SAVED = (
    "Put jax.checkpoint around the layer or the loop body that holds this line, so that it is "
    "computed again and not kept. Or use a smaller batch, or shard it."
)
_ARGUMENTS = "Shard the arguments over more cards, or store them in a narrower type."
_RESULTS = (
    "If the results replace arguments, donate those: donate_argnums for jax.jit, or donate= for "
    "eqx.filter_jit. Otherwise shard them over more cards."
)
_TEMPORARY = "Compute this in blocks, as jax.lax.map does with a batch_size; or shard it."


def too_large(needed: int, available: int, largest: PeakBytes, share: int) -> Fault:
    """`share` is the memory of the `largest` entry, or of all the arguments if it is one."""
    holder, hint = "this line holds", _SAVED if largest.saved else _TEMPORARY
    if largest.kind == "argument":
        holder, hint = "its arguments hold", _ARGUMENTS
    elif largest.kind == "result" and not largest.saved:
        hint = _RESULTS
    return Fault(
        rule=RULE,
        message=f"the program needs {size(needed)}, and the card has {size(available)}; "
        f"{holder} {size(share)} at the peak",
        hint=hint,
        kind="card",
    )


def beyond_pool(needed: int, available: int, pool: float, setting: str) -> Fault:
    enough = math.ceil(100 * needed / available) / 100
    return Fault(
        rule=RULE,
        message=f"the program needs {size(needed)}, and JAX takes only {pool:.0%} of the card "
        f"({size(int(pool * available))})",
        hint=f"Set the environment variable {setting} to {enough} or more. CUDA's own libraries "
        "need some of what is left.",
        kind="pool",
        severity="warning",
    )


RULE = Rule(
    "device-memory",
    "error",
    "On the card, the call would fail with RESOURCE_EXHAUSTED.",
    is_advisory=True,
    summary="A program needs more memory than the card has, or than JAX takes of it.",
    failing="""
    step = jax.jit(lambda w: 0.9 * w)
    report = jaxsafe.preview(step, jax.ShapeDtypeStruct((50, 2**28), "float32"), wrt=None).report
    """,
    fixed="""
    step = jax.jit(lambda w: 0.9 * w, donate_argnums=0)
    report = jaxsafe.preview(step, jax.ShapeDtypeStruct((50, 2**28), "float32"), wrt=None).report
    """,
)
