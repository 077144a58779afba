import json
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
READ = "import jax\nstep = jax.jit(lambda x: x); [float(step(1.0)) for _ in range(20)]\n"


@pytest.fixture
def run(tmp_path):
    def run(*args, script=None, through=("-m", "jaxsafe", "run")):
        if script:
            (tmp_path / "sub").mkdir(exist_ok=True)
            (tmp_path / "sub" / "job.py").write_text(script)
        command = [sys.executable, *through, *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    return run


def test_the_leaky_example(run, tmp_path):
    done = run("--format", "json", "--output", "out.json", EXAMPLES / "train_leaky.py")
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    errors = {f["rule"]: f for f in findings if f["severity"] != "note"}
    assert (done.returncode, sorted(errors)) == (1, ["host-callback", "host-sync"])
    assert "diffeqsolve" in errors["host-callback"]["source"]
    assert "float(loss)" in errors["host-sync"]["source"] and errors["host-sync"]["count"] == 100
    assert done.stdout.startswith("loss") and "host-sync" not in done.stdout


def test_the_repaired_example(run):
    done = run("--strict", EXAMPLES / "train_repaired.py")
    assert done.returncode == 0 and "-> 0.0000" in done.stdout and "no findings" in done.stdout


@pytest.mark.parametrize("how", [("sub/job.py",), ("-m", "sub.job")])
def test_the_script_sees_what_python_shows_it(how, run):
    script = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
import equinox, jax.numpy as jnp
print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].os, jnp.ones(1).dtype)
"""
    args = *how, "--strict", "-m", "--", "x"
    expected = run(*args, script=script, through=()).stdout
    assert "float64" in expected
    assert run(*args).stdout.startswith(f"{expected}ok: no findings in {how[-1]}\nwatched: ")


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("raise KeyError('mine')", 1, "KeyError: 'mine'"),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit(0)", 1, ""),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 143, ""),
    ],
)
def test_however_it_ends(ending, status, says, run):
    done = run("sub/job.py", script=READ + ending)
    assert done.returncode == status and says in done.stderr and "cli" not in done.stderr
    assert "sub/job.py:2" in done.stdout


def test_a_script_that_imports_jaxsafe_first(run):
    assert run("sub/job.py", script="import jaxsafe\njaxsafe.check\n" + READ).returncode == 1
    assert run("--ignore", "host-sync", "sub/job.py").returncode == 0


@pytest.mark.parametrize(
    "args",
    [
        (),
        ("absent.py",),
        ("-m", "absent"),
        ("--ignore", "sync", "sub/job.py"),
        ("--output", "no/such/file", "sub/job.py"),
        ("--output", "sub/job.py", "sub/job.py"),
    ],
)
def test_it_could_not_do_the_job(args, run):
    done = run(*args, script="print('ran')")
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("jaxsafe: ")
