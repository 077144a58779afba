import gc
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp

import jaxsafe

from .timing import interleaved, peak_mebibytes, seconds


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def transformer(layers, width=256, hidden=1024, vocabulary=1000, length=64):
    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    def loss(params, tokens):
        x = params["embed"][tokens]
        for p in params["layers"]:
            q, k, v = jnp.split((norm(x) @ p["qkv"]).reshape(1, length, -1, 64), 3, axis=2)
            x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
            x += (jax.nn.silu(norm(x) @ p["gate"]) * (norm(x) @ p["up"])) @ p["down"]
        return -jnp.mean(jax.nn.log_softmax(x @ params["head"])[jnp.arange(length), tokens])

    layer = {"qkv": f32(width, 3 * width), "out": f32(width, width), "down": f32(hidden, width)}
    layer |= {"gate": f32(width, hidden), "up": f32(width, hidden)}
    params = {"embed": f32(vocabulary, width), "head": f32(width, vocabulary)}
    return loss, params | {"layers": [layer] * layers}, jax.ShapeDtypeStruct((length,), jnp.int32)


def ode(w, y0):
    term = diffrax.ODETerm(lambda t, y, w: jnp.tanh(w @ y))
    controller = diffrax.PIDController(1e-3, 1e-6)
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 1, 0.1, y0, w, stepsize_controller=controller
    )
    return solution.ys.sum()


def by_index(x):
    return sum(x[i] * x[i] for i in range(len(x)))


def cold():
    jax.clear_caches()
    gc.collect()


def lower(fn, *args):
    return jax.jit(jax.value_and_grad(fn)).lower(*args)


def seven_billion():
    fn, params, tokens = transformer(34, 4096, 11008, 32000, 2048)
    assert jaxsafe.check(fn, params, tokens).ok
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{count / 1e9:.1f} billion abstract parameters: peak memory {peak_mebibytes():.0f} MiB")


def main():
    programs = {
        "2-layer transformer": transformer(2),
        "12-layer transformer": transformer(12),
        "120-layer transformer": transformer(120),
        "diffrax solve": (ode, f32(8, 8), f32(8)),
    }
    checks = {}
    for name, call in programs.items():
        checks[name], peer = interleaved(
            lambda call=call: jaxsafe.check(*call),
            lambda call=call: lower(*call),
            rounds=3,
            before=cold,
        )
        print(f"{name}: check {checks[name]:.2f} s, {checks[name] / peer:.2f}x trace and lower")
    growth = checks["120-layer transformer"] / checks["12-layer transformer"]
    print(f"ten times the layers: {growth:.1f}x the time")

    if sys.platform == "linux":
        code = "from benchmarks.checker import seven_billion; seven_billion()"
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", code], check=True)

    cold()
    ours = seconds(lambda: jaxsafe.check(by_index, f32(1000)))
    peer = seconds(lower(by_index, f32(1000)).compile)
    print(f"loop over 1,000 elements: check {ours:.2f} s, {peer / ours:.1f}x sooner than XLA")
    for name, fn in [("indexing", by_index), ("iterating", sum)]:
        taken = seconds(lambda fn=fn: jaxsafe.check(fn, f32(10**6)))
        print(f"{name} over a million elements: refused in {taken:.2f} s")
    taken = seconds(lambda: jaxsafe.check(lambda x: sum(x[i] for i in range(10**6)), f32(10**6, 8)))
    print(f"indexing over a million rows: refused in {taken:.1f} s")
