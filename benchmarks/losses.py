"""The value and gradient of a mean loss over 32,000 classes."""

import jax.numpy as jnp
import optax

from jaxsafe import nn

from .layers import RANDOM, compiled, in_torch, normal, torch
from .timing import compare

CLASSES = 32_000
optax_loss = optax.softmax_cross_entropy_with_integer_labels


def mean_of(loss, *args):
    return compiled(lambda *args: loss(*args).mean(), *args, wrt=tuple(range(len(args) - 1)))


def compare_with_memory(title, ours, peers, rounds):
    compare(title, ours, peers, rounds)
    sizes = {name: run for name, run in {"ours": ours, **peers}.items() if name != "PyTorch"}
    print("  temporaries, MiB:", {name: round(run.mebibytes) for name, run in sizes.items()})


def main():
    ids = jnp.asarray(RANDOM.integers(CLASSES, size=4096))
    for dtype in ("float32", "bfloat16"):
        args = normal(2048, CLASSES).astype(dtype), ids[:2048]
        peers = {"optax": mean_of(optax_loss, *args)}
        if torch and dtype == "float32":
            loss = lambda logits, ids: torch.nn.functional.cross_entropy(logits, ids.long())
            peers["PyTorch"] = in_torch(loss, 1.0, *args)
        compare_with_memory(f"cross_entropy, {dtype}", mean_of(nn.cross_entropy, *args), peers, 15)
    args = normal(4096, 256), normal(CLASSES, 256) / 16, ids
    plain = lambda loss: mean_of(lambda hidden, weight, ids: loss(hidden @ weight.T, ids), *args)
    peers = {"the plain form": plain(nn.cross_entropy), "that with optax": plain(optax_loss)}
    compare_with_memory("linear_cross_entropy", mean_of(nn.linear_cross_entropy, *args), peers, 5)
