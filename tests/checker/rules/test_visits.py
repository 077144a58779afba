"""`check` and the guard agree on what visits an array one element at a time."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxsafe
from tests.helpers import f32, normal, only, setting_up, watched

pytestmark = pytest.mark.jaxsafe(False)


def written(write):
    def visit(x):
        for i in range(len(x)):
            x = write(x, i)
        return x.sum()

    return visit


def read(element):
    return lambda x: sum(element(x, i).sum() for i in range(len(x)))


SPELLINGS = {
    "index": read(lambda x, i: x[i]),
    "from the end": read(lambda x, i: x[-1 - i]),
    "slice": read(lambda x, i: x[i : i + 1]),
    "device index": read(lambda x, i: x[jnp.int32(i)]),
    "get": read(lambda x, i: x.at[i].get()),
    "take": read(lambda x, i: jnp.take(x, i)),
    "take method": read(lambda x, i: x.take(i)),
    "take_along_axis": read(lambda x, i: jnp.take_along_axis(x, jnp.array([i]), 0)),
    "dynamic_index_in_dim": read(lambda x, i: lax.dynamic_index_in_dim(x, i)),
    "dynamic_slice": read(lambda x, i: lax.dynamic_slice(x, (i,), (1,))),
    "index_in_dim": read(lambda x, i: lax.index_in_dim(x, i)),
    "recomputed": read(lambda x, i: jnp.sin(x)[i]),
    "iteration": lambda x: sum(v for v in x),
    "reversed": lambda x: sum(v for v in reversed(x)),
    "unstack": lambda x: sum(jnp.unstack(x)),
    "split": lambda x: sum(jnp.split(x, len(x))).sum(),
    "set": written(lambda x, i: x.at[i].set(0.5)),
    "add to a slice": written(lambda x, i: x.at[i : i + 1].add(0.5)),
    "dynamic_update": written(lambda x, i: lax.dynamic_update_index_in_dim(x, 0.5, i, 0)),
    "put": written(lambda x, i: jnp.put(x, i, 0.5, inplace=False)),
}
# Each gives the vectors to visit, from a matrix.
NESTINGS = {
    "one vector": lambda m: [m.ravel()],
    "rows": lambda m: list(m),
    "computed rows": lambda m: [row**2 for row in m],
    "ragged rows": lambda m: [m[i, : m.shape[1] - i % 2] for i in range(len(m))],
}


def verdicts(fn, *args):
    found = lambda report: "scalar-indexing" in {f.rule for f in report.errors}
    with setting_up():
        return found(jaxsafe.check(fn, *args, wrt=None)), found(watched(fn, *args))


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling(name):
    assert verdicts(SPELLINGS[name], normal(16)) == (True, True)
    assert verdicts(SPELLINGS[name], normal(8)) == (False, False)


@settings(max_examples=20)
@given(
    spelling=st.sampled_from(sorted(SPELLINGS)),
    nesting=st.sampled_from(sorted(NESTINGS)),
    rows=st.integers(1, 7),
    columns=st.integers(3, 4),
)
def test_a_planted_visit_is_found_from_16_elements(spelling, nesting, rows, columns):
    fn = lambda m: sum(SPELLINGS[spelling](vector) for vector in NESTINGS[nesting](m))
    elements = rows * columns - (rows // 2 if nesting == "ragged rows" else 0)
    assert verdicts(fn, normal(rows, columns)) == (elements >= 16,) * 2


def layer_losses(weights, h):
    total = 0.0
    for i in range(24):
        h = jnp.tanh(h @ h)
        total += weights[i] * jnp.mean(h**2)
    return total


def schedule(rates, w):
    for step in range(60):
        w = w - rates[step] * w
    return w


jitted_step = jax.jit(lambda w, rate: w - rate * w)


def jitted_schedule(rates, w):
    for rate in rates:
        w = jitted_step(w, rate)
    return w


def unpacked_state(_, m):
    y = m[0, :2]
    for _ in range(30):
        angle, speed = y
        y = y + jnp.stack([speed, -angle])
    return y


@pytest.mark.parametrize(
    "fn",
    [
        *(layer_losses, schedule, jitted_schedule, unpacked_state),
        lambda x, _: [(x + i)[i] for i in range(40)],
        lambda x, m: [x[i] * jnp.tanh(m + i) for i in range(60)],
        lambda x, _: [jnp.sort(x + i)[0] for i in range(20)],
    ],
)
def test_coefficients_and_single_picks(fn):
    assert verdicts(fn, normal(60), normal(3, 3)) == (False, False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, m: sum(x[i] * m[i] for i in range(60)),
        lambda x, m: sum(x[i] / x.sum() for i in range(20)),
        lambda x, m: sum(m[i][0] for i in range(20)),
        lambda x, m: sum(a * b * c for a, b, c in m),
    ],
)
def test_loops_that_only_resemble_those(fn):
    assert verdicts(fn, normal(60), normal(60, 3)) == (True, True)


def after_a_product(w, x):
    h = jnp.tanh(w @ x)
    return sum(h[i] for i in range(20))  # here


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_batch_axis_that_has_moved(wrap):
    batched = jax.vmap(wrap(after_a_product), (None, 0))
    assert only(jaxsafe.check(batched, f32(20, 8), f32(5, 8)), "scalar-indexing").count == 20


def test_the_rows_or_columns_of_an_array_that_vmap_shares():
    fn = jax.vmap(lambda x, b: x + sum(b[i] + b[:, i] for i in range(20)), (0, None))
    assert jaxsafe.check(fn, f32(20, 20), f32(20, 20)).ok
