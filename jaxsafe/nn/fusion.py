"""Identity functions that block an optimisation of XLA's CPU backend, and of no other."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def distinct_on_cpu(x: Array) -> Array:
    """`x`, behind a barrier to common subexpression elimination."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def unfused_on_cpu(x: Array) -> Array:
    """`x`, behind a barrier to fusion.

    A matrix product that is fused with a reduction makes both several times slower. XLA removes an
    `optimization_barrier` before it fuses, so this rounds `x` to its own precision instead.
    """
    info = jnp.finfo(x.dtype)
    rounded = lambda x: lax.reduce_precision(x, info.nexp, info.nmant)
    return lax.platform_dependent(x, cpu=rounded, default=lambda x: x)
