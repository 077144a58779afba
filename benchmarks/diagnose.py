import contextlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify

import jaxsafe

from .checker import cold, transformer
from .timing import interleaved, peak_mebibytes

X = jnp.array([0.0, 1.0])


def once(fn, *args):
    return jax.block_until_ready(jax.jit(jax.value_and_grad(fn))(*args))


def real_transformer():
    fn, shapes, tokens = transformer(12)
    key = jax.random.key(0)
    params = jax.tree.map(lambda s: 0.02 * jax.random.normal(key, s.shape), shapes)
    return fn, params, jax.random.randint(key, tokens.shape, 0, 1000)


def long_scan():
    def rollout(x):
        def step(x, i):
            return jnp.tanh(x) + jnp.sqrt(x**2 * (i != 9000)) / 9, None

        return lax.scan(step, x, jnp.arange(10_000))[0].sum()

    return rollout, jnp.ones(4096)


def memory(work):
    """Run in a process of its own."""
    if work == "saved":
        saved = jaxsafe.diagnose(*transformer(34, 4096, 11008, 32000, 2048)).saved
        work = f"{sum(row.bytes for row in saved) / 2**30:.0f} GiB saved by 7 billion parameters"
    else:
        {"gradient": once, "diagnose": jaxsafe.diagnose}[work](*long_scan())
    print(f"peak memory of the process, {work}: {peak_mebibytes():.0f} MiB")


# In each of the faults, the last line but one is to blame.
def norm_at_zero(x):
    y = jnp.linalg.norm(x * x[0])
    return 2 * y


def discarded_branch(x):
    y = jnp.sqrt(x - 0.5)
    return jnp.where(x > 0.5, y, 0).sum()


def log_of_softmax(x):
    y = jnp.log(jax.nn.softmax(200 * x))
    return jnp.dot(x, y)


def overflow(x):
    y = jnp.exp(100 * x)
    return (y / (1 + y)).sum()


def root_in_a_scan(x):
    step = lambda x, _: (jnp.maximum(x - 1, 0), jnp.sqrt(x))
    return lax.scan(step, x + 3, length=6)[1].sum()


def after_a_harmless_nan(x):
    weights = jnp.where(X > 0, jnp.log(lax.stop_gradient(x) - 0.5), 1)
    y = x**0.5
    return jnp.dot(weights, y)


FAULTS = norm_at_zero, discarded_branch, log_of_softmax, overflow, root_in_a_scan
FAULTS += (after_a_harmless_nan,)
LOOK_ALIKES = (
    lambda x: jnp.dot(x, jnp.where(X > 0, jnp.log(lax.stop_gradient(x) - 0.5), 0)),
    lambda x: jnp.nansum(lax.stop_gradient(x / x)) * x.sum(),
    lambda x: jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf))[1],
    lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0).sum(),
    lambda x: jnp.minimum(1 / lax.stop_gradient(x), 9).dot(x),
    lambda x: jax.nn.logsumexp(200 * x),
)


def lines_in(error):
    """The innermost line of this file in each of the stacks that an exception shows."""
    lines = []
    while error is not None:
        here, entry = [], error.__traceback__
        while entry is not None:
            here += [entry.tb_lineno] * (entry.tb_frame.f_code.co_filename == __file__)
            entry = entry.tb_next
        lines, error = lines + here[-1:], error.__cause__
    return lines


def debug_nans(fn, is_jitted, infs=False):
    gradient = jax.value_and_grad(fn)
    try:
        with (
            jax.debug_nans(True),
            jax.debug_infs(infs),
            jax.disable_jit(not is_jitted),
            contextlib.redirect_stdout(None),
        ):
            (jax.jit(gradient) if is_jitted else gradient)(X)
    except FloatingPointError as error:
        return lines_in(error) or [0]
    return []


def checkified(fn):
    error, _ = jax.jit(checkify.checkify(jax.value_and_grad(fn), checkify.float_checks))(X)
    if (raised := error.get_exception()) is None:
        return []
    shown = re.findall(rf"{re.escape(__file__)}:(\d+)", str(raised.traceback_info))
    return [int(line) for line in shown[:1]] or [0]


TOOLS = {
    "`diagnose`": lambda fn: [finding.line for finding in jaxsafe.diagnose(fn, X).errors],
    "`jax_debug_nans`, under `jit`": lambda fn: debug_nans(fn, True),
    "`jax_debug_nans`, with `jit` disabled": lambda fn: debug_nans(fn, False),
    "the same, with `jax_debug_infs` too": lambda fn: debug_nans(fn, False, True),
    "`checkify.float_checks`": checkified,
}


def main():
    for name, call in {"12-layer transformer": real_transformer(), "scan": long_scan()}.items():
        ours, peer = interleaved(
            lambda call=call: jaxsafe.diagnose(*call),
            lambda call=call: once(*call),
            rounds=3,
            before=cold,
        )
        found = [finding.message for finding in jaxsafe.diagnose(*call).findings]
        print(f"{name}: {ours:.1f} s, {ours / peer:.1f}x compiling and running once; {found}")
    for work in ("gradient", "diagnose", "saved") if sys.platform == "linux" else ():
        sys.stdout.flush()
        code = f"from benchmarks.diagnose import memory; memory({work!r})"
        subprocess.run([sys.executable, "-c", code], check=True)

    print(f"| tool | of {len(FAULTS)} faults: noticed | at the right line | false alarms |")
    blamed = [max(line or 0 for *_, line in fn.__code__.co_lines()) - 1 for fn in FAULTS]
    for name, tool in TOOLS.items():
        named = list(map(tool, FAULTS))
        right = sum(line in lines for line, lines in zip(blamed, named))
        alarms = sum(bool(tool(fn)) for fn in LOOK_ALIKES)
        print(f"| {name} | {sum(map(bool, named))} | {right} | {alarms} of {len(LOOK_ALIKES)} |")
