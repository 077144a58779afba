"""The program that the dump in `step/` was compiled from."""

import jax
import jax.numpy as jnp
from jax import lax

CARDS, LAYERS, ROWS, WIDTH = 4, 3, 4096, 128
MESH = jax.sharding.AbstractMesh((CARDS,), ("d",), (jax.sharding.AxisType.Auto,))
ARGUMENTS = [
    jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(MESH, spec))
    for shape, spec in [((LAYERS, WIDTH, WIDTH), jax.P(None, "d")), ((ROWS, WIDTH), jax.P("d"))]
]


def layer(x, w):
    return jnp.sin(x @ w), None  # layer


def loss(weights, x):
    x = lax.scan(layer, x, weights)[0]  # scan
    return jnp.sum(jnp.fft.fft(x, axis=0).real ** 2)  # fft


@jax.jit(donate_argnums=0)
def step(weights, x):
    return weights - jax.grad(loss)(weights, x)
