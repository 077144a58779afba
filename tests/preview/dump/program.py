"""The program that the dump in this folder was compiled from. `write.py` compiles it again."""

import jax
import jax.numpy as jnp
from jax import lax

STEPS = 7


def repeat(x):
    return lax.scan(lambda x, _: (jnp.sin(x), None), x, length=STEPS)[0]  # scan


def program(x):
    x = repeat(x)  # call
    x = lax.while_loop(lambda x: x[0] < 9, jnp.exp, x)  # while
    x = jax.pure_callback(abs, x, x)  # callback
    # XLA turns cheap branches into a select, and makes a CUDA graph only of several kernels.
    x = lax.cond(x[1] > 0, jnp.cumsum, jnp.sort, jnp.tanh(x) / x.max())  # cond
    return jnp.cumsum(x) / x.sum()
