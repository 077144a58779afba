import pickle

import diffrax
import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree

from jaxsafe import FlatParams, flatten
from tests.helpers import assert_clean, assert_close, flax_nnx, host, key, normal, ones, setting_up


@pytest.fixture
def mlp():
    with setting_up():
        return eqx.nn.MLP(2, 3, 4, 1, key=key())


def dense():
    return flatten({"weight": normal(4, 2), "bias": normal(4, seed=1)})


def test_the_flat_parameters_report():
    loss = lambda p, x: jnp.sum(x @ p.weight.T + p.bias[None])
    x = normal(4, 2, seed=2)
    gradient = jax.jit(jax.grad(loss))(dense(), x)
    assert isinstance(gradient, FlatParams) and gradient.data.shape == (12,)
    assert_close(gradient.bias, np.full(4, 4.0))
    assert_close(gradient.weight, np.tile(host(x).sum(0), (4, 1)))
    assert assert_clean(loss, dense(), x).findings == ()


leaves = st.lists(st.integers(0, 3), max_size=2).map(lambda s: normal(*s, seed=sum(s)))
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "data", "x.y", "0"]), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(trees)
def test_any_tree_round_trips_in_ravel_order_and_labels_invert(tree):
    p = flatten(tree)
    expected = np.concatenate([np.zeros(0), *map(np.ravel, host(jax.tree.leaves(tree)))])
    assert_close(p.data, expected, 0)
    assert len(jax.tree.leaves(p)) == 1
    jax.tree.map(lambda a, b: assert_close(a, b, 0), p.unflatten(), tree)
    assert [p.position(label) for label in p.labels()] == list(range(len(expected)))
    assert [p.label(i) for i in range(len(expected))] == p.labels()


def test_reading(mlp):
    p = flatten(mlp)
    for weight in (
        p.layers[1].weight,
        p["layers[1].weight"],
        p["layers.-1.weight"],
        p["layers", 1, "weight"],
    ):
        assert_close(weight, mlp.layers[1].weight, 0)
    with setting_up():
        assert_close(p.data, ravel_pytree(eqx.filter(mlp, eqx.is_array))[0], 0)
        assert_close(p(ones(2)), mlp(ones(2)))
    assert (p.in_size, p.activation, len(p.layers)) == (2, mlp.activation, 2)
    assert_close(p.layers[1].data, host(p.data)[p.position("layers[1]")], 0)
    chosen = p.select("layers[1].bias", "layers[0].bias")
    assert_close(chosen.data, np.concatenate(host([mlp.layers[1].bias, mlp.layers[0].bias])), 0)
    assert (
        repr(dense())
        == "FlatParams(float32[12])\n   0:4  bias    shape (4,)\n  4:12  weight  shape (4, 2)"
    )


def test_flax():
    nnx = flax_nnx()
    with setting_up():
        variables = flax.linen.Dense(3).init(key(), ones(2))
        module = nnx.Sequential(
            nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        )
    assert_close(flatten(variables).params.kernel, variables["params"]["kernel"], 0)
    assert flatten(module).data.shape == (9,)
    assert_close(flatten(module).unflatten().layers[0](ones(2)), module.layers[0](ones(2)))


def test_nothing_is_lost():
    tree = {"n": jax.device_put(np.int32(2**24 + 1)), "key": key(3), "name": "x", "rate": 0.5}
    tree |= {"half": normal(3, dtype=np.float16), "brain": normal(3, dtype=jnp.bfloat16)}
    p = flatten(tree)
    back = jax.jit(lambda p: p)(p).unflatten()
    assert (p.data.shape, p.data.dtype, back["name"]) == ((7,), np.float32, "x")
    for name in ("n", "key", "half", "brain"):
        assert back[name].dtype == tree[name].dtype and host((back[name] == tree[name]).all())
    with setting_up():  # pickle reads an array with an implicit transfer
        pickled = pickle.dumps(dense())
    assert_close(pickle.loads(pickled).weight, dense().weight, 0)


def test_updates_and_arithmetic():
    p = dense()
    assert_close(p.at["bias"].set(2.0).data, np.r_[[2.0] * 4, host(p.weight).ravel()])
    assert_close(p.at["weight"].add(ones(4, 2)).weight, host(p.weight) + 1)
    nested = flatten({"a": {"u": ones(2), "v": ones(1)}, "b": ones(1)})
    assert_close(
        nested.at["a"].set({"u": np.float32([4, 5]), "v": ones(1)}).data, np.array([4.0, 5, 1, 1])
    )
    assert_close((1 - 2 * p + p**2 / (p - p + 1)).bias, (1 - host(p.bias)) ** 2)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (
            lambda p: p + flatten({"weight": ones(2, 4), "bias": ones(4)}),
            ValueError,
            r"`weight` as shape \(4, 2\).*\(2, 4\)",
        ),
        (lambda p: p - flatten({"weight": ones(4, 2), "b": ones(4)}), ValueError, "`bias`.*`b`"),
        (lambda p: p.wieght, AttributeError, "'wieght'.*bias, weight"),
        (lambda p: p["bias.x"], KeyError, "no 'x' in bias"),
        (lambda p: p[:3], TypeError, r"index \.data"),
        (lambda p: p.at["weight"].set(ones(2, 4)), ValueError, r"\(4, 2\).*\(2, 4\)"),
        (lambda p: p.with_data(ones(11)), ValueError, r"length 12.*\[11\]"),
        (lambda p: p.label(12), IndexError, "12"),
        (lambda p: p.position("bias[4]"), IndexError, r"bias\[4\]"),
        (lambda p: setattr(p, "bias", 0), AttributeError, "immutable"),
        (lambda p: flatten([np.ones(1), ones(1)]), TypeError, "float32 and float64"),
        (lambda p: flatten([1j, ones(1)]), TypeError, "complex64 and float32"),
    ],
)
def test_bad_input(call, error, says):
    with pytest.raises(error, match=says):
        call(dense())


def test_transformations():
    p = dense()
    batch = jax.vmap(flatten)({"weight": normal(5, 4, 2), "bias": normal(5, 4)})
    assert_close(batch.weight, normal(5, 4, 2), 0)
    assert_close(jax.vmap(lambda p: p.weight)(batch), batch.weight, 0)
    inside = jax.jit(jax.grad(lambda w, n: jnp.sum(flatten({"w": w, "n": n}).data ** 2)))
    assert_close(inside(p.bias, jax.device_put(np.int32(1))), 2 * host(p.bias))
    hessian = jax.jit(jax.hessian(lambda v: jnp.sum(p.with_data(v).bias ** 2)))(p.data)
    assert_close(hessian, np.diag([2.0] * 4 + [0] * 8))

    def reads_inside_and_after_a_scan(p):
        return jax.lax.scan(lambda h, _: (h + p.bias, None), jnp.zeros(4), length=2)[0] + p.bias

    assert_close(jax.jit(reads_inside_and_after_a_scan)(p), 3 * host(p.bias))


def test_optax_and_saving(tmp_path):
    p, optimiser = dense(), optax.adam(0.1)

    @jax.jit
    def step(p):
        gradient = jax.grad(lambda p: jnp.sum(p.bias**2))(p)
        return optax.apply_updates(p, optimiser.update(gradient, optimiser.init(p))[0])

    assert_close(step(p).bias, host(p.bias) - 0.1 * np.sign(host(p.bias)))
    stepped = step(p)
    with setting_up():  # Equinox saves and loads with implicit transfers
        eqx.tree_serialise_leaves(tmp_path / "p.eqx", stepped)
        loaded = eqx.tree_deserialise_leaves(tmp_path / "p.eqx", p)
    assert_close(loaded.bias, stepped.bias, 0)


@pytest.mark.jaxsafe(ignore="host-callback")
def test_as_a_diffrax_state():
    term = diffrax.ODETerm(lambda t, y, _: -y)
    with setting_up():  # stock diffrax makes transfers while it is traced
        end = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, dense()).ys
    assert_close(end.weight, np.exp(-1) * host(dense().weight)[None])


def test_one_structure_compiles_once(mlp):
    traces = []
    read = jax.jit(lambda p: traces.append(p) or p.data)
    for scale in (1, 2):
        read(scale * flatten({"mlp": mlp, "ids": np.arange(3)}))
    assert len(traces) == 1


def test_reading_many_fields_is_one_split():
    p = flatten({f"f{i}": ones(2) for i in range(30)})
    loss = lambda p: sum(jnp.sum(p[name] ** 2) for name in p)
    text = jax.jit(jax.grad(loss)).lower(p).as_text()
    assert (
        "pad" not in text and "dynamic_update_slice" not in text and text.count("call @_split") == 2
    )
    assert_clean(loss, p)
