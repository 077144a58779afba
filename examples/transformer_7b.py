"""A whole Adam step of a 7-billion-parameter transformer, previewed on 8 and on 64 H100s.

    JAX_PLATFORMS=cpu python examples/transformer_7b.py

It needs the cuda13 extra and no GPU, and allocates no array.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxsafe

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY = 32, 4096, 32, 12_288, 32_000
TOKENS, SEQUENCES_PER_CARD = 4096, 1
SHAPES = {
    "embedding": (VOCABULARY, WIDTH),
    "layers": {
        "qkv": (LAYERS, WIDTH, 3 * WIDTH),
        "out": (LAYERS, WIDTH, WIDTH),
        "up": (LAYERS, WIDTH, 2 * HIDDEN),
        "down": (LAYERS, HIDDEN, WIDTH),
    },
    "output": (WIDTH, VOCABULARY),
}
OPTIMISER = optax.adam(3e-4)


def normalise(x):
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def layer(x, weights):
    w = optax.tree.cast(weights, jnp.bfloat16)
    q, k, v = jnp.split((normalise(x) @ w["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
    attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    x = x + attended.reshape(x.shape) @ w["out"]
    gate, value = jnp.split(normalise(x) @ w["up"], 2, axis=-1)
    return x + (jax.nn.silu(gate) * value) @ w["down"]


def build(cards=8, checkpoint=False):
    """The step and its arguments. The weights, Adam's moments and the batch are all sharded."""
    mesh = jax.sharding.AbstractMesh((cards,), ("data",), (jax.sharding.AxisType.Auto,))
    split = lambda *axes: jax.NamedSharding(mesh, jax.P(*axes))
    by_sample = lambda x: jax.lax.with_sharding_constraint(x, split("data"))
    block = jax.checkpoint(layer) if checkpoint else layer

    def loss(params, tokens):
        x = by_sample(params["embedding"].astype(jnp.bfloat16)[tokens[:, :-1]])
        x, _ = jax.lax.scan(lambda x, w: (by_sample(block(x, w)), None), x, params["layers"])
        logits = by_sample(normalise(x) @ params["output"].astype(jnp.bfloat16)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, tokens):
        value, gradient = jax.value_and_grad(loss)(params, tokens)
        updates, state = OPTIMISER.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    def sharded(array):
        rows = split(*[None] * (array.ndim - 2), "data") if array.ndim else split()
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=rows)

    is_shape = lambda node: isinstance(node, tuple)
    params = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, "float32"), SHAPES, is_leaf=is_shape)
    tokens = jax.ShapeDtypeStruct((cards * SEQUENCES_PER_CARD, TOKENS + 1), "int32")
    return step, jax.tree.map(sharded, (params, jax.eval_shape(OPTIMISER.init, params), tokens))


if __name__ == "__main__":
    for cards in (8, 64):
        for checkpoint in (False, True):
            step, args = build(cards, checkpoint)
            print(f"== {cards} cards, {'with' if checkpoint else 'without'} jax.checkpoint")
            print(jaxsafe.preview(step, *args, gpu="h100", wrt=None), end="\n\n")
