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

from jaxsafe import FlatParams, flatten, per_field
from tests.helpers import (
    assert_clean,
    assert_close,
    flax_nnx,
    host,
    key,
    normal,
    ones,
    reading,
    setting_up,
)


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
        "pad" not in text and "dynamic_update_slice" not in text and text.count("call @split") == 2
    )
    assert_clean(loss, p)


def test_equality_and_the_mapping_interface():
    p = flatten({"c": {"a": ones(2)}, "d": 2.0})
    same = [p["c"] == p.c, p == 1 * p, p != 2 * p, p != p.c, p == np.float32([1, 1, 2])]
    assert all(host(same)) and p != "p" and len({p, p}) == 1
    assert p.keys() == ["c", "d"] == [name for name, _ in p.items()] and "d" in p and "a" not in p
    assert host(p.values()[1]) == 2
    with reading():
        assert np.asarray(p).tolist() == [1, 1, 2] and np.asarray(p.c, "f8").dtype == np.float64
    shadowed = flatten({"norm": {"scale": ones(2)}, "keys": ones(3), "merge": ones(1)})
    assert shadowed.norm.scale.shape == (2,) and shadowed.keys.shape == (3,)
    assert (shadowed | {"x": 1.0}).data.shape == (7,)


def test_merging_selecting_and_slicing_keep_batch_axes():
    tree = {"a": normal(3, 2), "list": [normal(3, n, seed=n) for n in (1, 2, 3)]}
    p, a, parts = jax.vmap(flatten)(tree), host(tree["a"]), host(tree["list"])
    assert_close(p.select("list[2]", "a").data, np.hstack([parts[2], a]), 0)
    for span in (slice(1, None), slice(None, -1), slice(None, None, -2)):
        assert_close(p.list[span].data, np.hstack(parts[span]), 0)
    assert_close(p["list[1:]"][0], parts[1], 0)
    assert_close(p.at["list"][1:].set(0.0).data, np.hstack([a, parts[0], np.zeros((3, 5))]), 0)
    merged = p.merge({"list": 7.0}, b=ones(1))
    assert_close(merged.data, np.hstack([a, np.ones((3, 1)), np.full((3, 1), 7.0)]), 0)
    assert host(flatten({"a": 1.0}) | flatten({"b": 2.0}) == flatten({"a": 1.0, "b": 2.0}))
    assert_close(flatten({"inner": dense(), "x": 1.0}).inner.weight, dense().weight, 0)


def test_products_norms_and_named_blocks():
    p, a = flatten({"u": normal(2, 2), "v": {"x": normal(3, seed=1)}}), normal(7, 7, seed=2)
    vector, matrix = host(p.data), host(a) + host(a).T
    assert_close(p @ (2 * p), 2 * vector @ vector)
    assert_close(a @ p, host(a) @ vector)
    assert_close(
        np.array(host([p.norm(), p.norm(1)])),
        np.array([np.hypot.reduce(vector), abs(vector).sum()]),
    )
    hessian = jax.jit(jax.hessian(lambda p, a: p @ a @ p))(p, a)
    for block in (hessian["u"]["v.x"], hessian.u.v.x, hessian["u", "v.x"]):
        assert_close(block, matrix[:4, 4:].reshape(2, 2, 3))
    assert_close(hessian.v.x.u, matrix[4:, :4].reshape(3, 2, 2))
    assert_close(p.block(hessian, "v", "u"), matrix[4:, :4])
    assert_close((hessian @ p).v.x, (matrix @ vector)[4:])
    assert p.label(jnp.argmax(p.data)) == p.labels()[vector.argmax()]
    assert host(flatten([np.full(4, 300, np.float16)]).norm()) == 600


def test_nnx_fields_act_as_arrays():
    nnx = flax_nnx()
    with setting_up():
        layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    p, kernel = flatten(layer), host(layer.kernel[...])
    assert_close(ones(2) @ p.kernel + p.bias, kernel.sum(0))
    for value in (ones(2, 3), ones(6), nnx.Param(ones(2, 3))):
        assert_close(p.at["kernel"].set(value).data, np.r_[[0.0] * 3, [1.0] * 6])
    assert p.position("kernel[1, 0]") == 6 and p.kernel.shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda p: p.at["bias"].set(1j), TypeError, "float32, but got complex64"),
        (lambda p: p.select("bias", ("bias",)), ValueError, "overlap"),
        (lambda p: flatten({"p": [p.bias]}).select("p", "p[0]"), ValueError, "overlap"),
        (lambda p: p @ p.select("bias"), ValueError, "different layouts"),
        (lambda p: p.merge([p.bias]), TypeError, "mappings.*list"),
        (lambda p: p.block(ones(3, 3), "bias", "bias"), ValueError, "12 by 12"),
        (lambda p: p.at["weight"]["bias"].set(0.0), KeyError, "no 'bias'"),
        (lambda p: per_field(optax.adam), TypeError, r"optax\.adam\(1e-3\)"),
    ],
)
def test_more_bad_input(call, error, says):
    with pytest.raises(error, match=says):
        call(dense())


def test_many_leaves_are_joined_in_groups():
    leaves = [np.full(2, i, np.float32) for i in range(200)]
    for tree in (leaves, jax.device_put(leaves)):
        assert_close(flatten(tree).data, np.arange(400.0) // 2, 0)


MATRICES = lambda tree: jax.tree.map(lambda leaf: leaf.ndim > 1, tree)
KINDS = lambda tree: jax.tree.map(lambda is_matrix: "ab"[is_matrix], MATRICES(tree))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.adamw(0.1, weight_decay=1.0, mask=MATRICES),
        lambda: optax.lamb(0.1),
        lambda: optax.contrib.muon(0.1),
        lambda: optax.multi_transform({"a": optax.set_to_zero(), "b": optax.sgd(0.1)}, KINDS),
        lambda: optax.MultiSteps(optax.adafactor(0.1), 2),
        optax.lbfgs,
    ],
)
def test_per_field_gives_what_the_optimiser_gives_on_the_pytree(make):
    tree = {"w": normal(3, 2), "b": [normal(2, seed=1)]}
    loss = lambda p: jnp.sum(jnp.tanh(p["w"] + p["b"][0][None]) ** 2)

    def trained(optimiser, params):
        def step(carry, _):
            params, state = carry
            value, gradient = jax.value_and_grad(loss)(params)
            extra = {"value": value, "grad": gradient, "value_fn": loss}
            updates, state = optimiser.update(gradient, state, params, **extra)
            return (optax.apply_updates(params, updates), state), None

        run = lambda params: jax.lax.scan(step, (params, optimiser.init(params)), length=2)[0][0]
        return flatten(jax.jit(run)(params)).data

    with setting_up():
        ours, theirs = trained(per_field(make()), flatten(tree | {"n": 3})), trained(make(), tree)
    assert_close(ours, theirs, 1e-4)
    assert abs(host(ours) - host(flatten(tree).data)).max() > 1e-3
