import sys

import pytest

from jaxsafe.cli import main

MODEL = """\
import jax, jax.numpy as jnp

def loss(x):
    jax.debug.print("{}", x)
    return sum(x)

def build():
    return loss, (jax.ShapeDtypeStruct((20,), "float32"),)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder whose `model.py` has a callback on line 4 and a loop over elements on line 5."""
    root = tmp_path / "project"
    root.mkdir()
    (root / "pyproject.toml").write_text("")
    (root / "model.py").write_text(MODEL)
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return root


@pytest.fixture
def check(project, capfd):
    """`jaxsafe check`, as its status and all that it printed."""

    def check(*flags, settings=None, target="model.py"):
        if settings is not None:
            (project / "pyproject.toml").write_text(f"[tool.jaxsafe]\n{settings}\n")
        status = main(["check", target, "--format", "concise", *flags])
        return status, "".join(capfd.readouterr())

    return check
