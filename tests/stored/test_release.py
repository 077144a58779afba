"""What a user stored with the release must open, and mean the same. `write.py` wrote the files."""

import dataclasses
import functools
import importlib
import json
import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxsafe
from tests.helpers import assert_close, host, setting_up
from tests.stored import write

FOLDER = Path(__file__).parent / "5e90233"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@functools.cache
def fresh():
    with setting_up():
        return write.arrays_and_layers() | write.records()


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def deserialised(name):
    with setting_up():  # Equinox reads each leaf with an implicit transfer
        blank = jax.tree.map(jax.numpy.zeros_like, fresh()[name])
        return eqx.tree_deserialise_leaves(FOLDER / f"{name}.eqx", blank)


def assert_holds(actual, stored):
    """Every stored field has its value still. A later version may add fields."""
    if isinstance(stored, dict):
        for field in stored:
            assert_holds(actual[field], stored[field])
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_holds(*pair)
    else:
        assert actual == stored


@pytest.mark.parametrize("opened", [unpickled, deserialised])
@pytest.mark.parametrize("name", write.USES)
def test_an_array_or_a_layer(name, opened):
    value, new = opened(name), fresh()[name]
    # The structure holds the classes and the static fields, and is part of jit's cache key.
    structure, new_structure = jax.tree.structure(value), jax.tree.structure(new)
    assert structure == new_structure and hash(structure) == hash(new_structure)
    for leaf, new_leaf in zip(jax.tree.leaves(value), jax.tree.leaves(new), strict=True):
        assert leaf.dtype == new_leaf.dtype
        assert_close(leaf, new_leaf)
    assert repr(value).startswith(f"{type(new).__name__}(")
    if "text" in EXPECTED[name]:
        assert repr(value) == EXPECTED[name]["text"]

    use, like = write.USES[name]
    x = jax.device_put(np.array(EXPECTED[name]["input"], like.dtype))
    assert_close(jax.jit(use)(value, x), np.array(EXPECTED[name]["output"]))


def test_a_flat_vector():
    names = fresh()["flat_params"]
    opened = names.with_data(np.load(FOLDER / "flat_vector.npy"))
    assert opened.labels() == EXPECTED["flat_params"]["labels"]
    with setting_up():
        tree = write.parameters()
    assert eqx.tree_equal(host(opened.unflatten()), host(tree))


@pytest.mark.parametrize("name", ["thresholds", "report", "preview"])
def test_a_record_equals_a_new_one(name):
    value, new = unpickled(name), write.records()[name]
    assert value == new and hash(value) == hash(new) and repr(value) == repr(new)
    assert dataclasses.replace(value) == new == pickle.loads(pickle.dumps(value))


def test_thresholds_keep_their_values_and_apply():
    thresholds = unpickled("thresholds")
    assert_holds(dataclasses.asdict(thresholds), EXPECTED["thresholds"])
    x = jax.ShapeDtypeStruct((3,), "float32")
    loop = lambda x: sum(x[i] for i in range(3))
    assert jaxsafe.check(loop, x).findings == ()
    found = jaxsafe.check(loop, x, thresholds=thresholds).findings
    assert "scalar-indexing" in {finding.rule for finding in found}


@pytest.mark.parametrize("name", ["report", "preview"])
def test_the_text_and_json_of_a_record(name):
    value = unpickled(name)
    assert str(value) == repr(value) == EXPECTED[name]["text"]
    assert_holds(json.loads(value.to_json()), json.loads(EXPECTED[name]["json"]))


def test_the_verdicts():
    report, preview = unpickled("report"), unpickled("preview")
    assert not report.ok and [finding.line for finding in report.errors] == [12]
    assert jaxsafe.Report.from_json(EXPECTED["report"]["json"]) == report
    assert (preview.forward.fits, preview.gradient.fits, preview.fits) == (True, False, False)
    assert preview.forward.memory_bytes == 2**22 + 2**10


@pytest.mark.parametrize(
    ("module", "name"),
    [("rule", "Fault"), ("rule", "Rule"), ("walk", "walk"), ("thresholds", "Thresholds")],
)
def test_a_documented_import(module, name):
    assert getattr(importlib.import_module(f"jaxsafe.checker.{module}"), name).__name__ == name
