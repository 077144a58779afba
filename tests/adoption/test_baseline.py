import json
import shutil
from pathlib import Path

import pytest

from tests.adoption.conftest import MODEL

WRITE, READ = ("--write-baseline", "known.json"), ("--baseline", "known.json")
STORED = Path(__file__).parent / "baseline_1.json"


def test_the_format_is_stable_and_version_1_opens(check, project):
    assert check(*WRITE)[0] == 0
    assert (project / "known.json").read_text() == STORED.read_text()
    status, text = check("--baseline", str(STORED))
    assert status == 0 and "2 in the baseline" in text


def test_it_survives_moved_lines_and_another_checkout(check, project, monkeypatch):
    check(*WRITE)
    other = shutil.copytree(project, project.parent / "other")
    moved = MODEL.replace("    return sum(x)", "\n\n    return sum( x )  # a remark")
    (other / "model.py").write_text("\n\n" + moved.replace('"{}"', "'{}'"))
    (other / "pyproject.toml").write_text('[tool.jaxsafe]\nbaseline = "known.json"')
    (other / "sub").mkdir()
    monkeypatch.chdir(other / "sub")
    status, text = check(target="../model.py")
    assert status == 0 and "No longer" not in text


@pytest.mark.parametrize("second", ['jax.debug.print("{}", x)', 'jax.debug.print("{}", 2 * x)'])
def test_a_second_fault_in_the_same_function_is_new(second, check, project):
    check(*WRITE)
    (project / "model.py").write_text(
        MODEL.replace("    return sum", f"    {second}\n    return sum")
    )
    status, text = check(*READ)
    assert (
        status == 1 and text.startswith("model.py:5:5: host-callback") and "model.py:4" not in text
    )


def test_entries_that_no_longer_occur_are_listed_and_other_runs_keep_theirs(check, project):
    (project / "second.py").write_text(MODEL)
    check(*WRITE), check(*WRITE, target="second.py")
    (project / "model.py").write_text(MODEL.replace("sum(x)", "x.sum()"))
    status, text = check(*READ)
    assert status == 0 and text.count("No longer occurs") == 1 and "return sum(x)" in text
    check(*WRITE)
    entries = json.loads((project / "known.json").read_text())["findings"]
    assert [entry["file"] for entry in entries] == ["model.py", "second.py", "second.py"]


@pytest.mark.parametrize(("broken", "status"), [("1 / 0", 2), ("float(x[0])", 1)])
def test_a_run_that_stops_early_loses_no_entry_and_does_not_pass(broken, status, check, project):
    check(*WRITE)
    before = (project / "known.json").read_text()
    (project / "model.py").write_text(
        MODEL.replace("    jax.debug", f"    {broken}\n    jax.debug")
    )
    assert check(*WRITE)[0] == check(*READ)[0] == status
    assert (project / "known.json").read_text() == before


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (None, "there is no baseline"),
        ("<<<<<<< HEAD", "cannot be read as a baseline"),
        ('{"version": 2, "findings": []}', "its version is 2"),
        ('{"version": 1, "ok": true, "findings": []}', "is a report"),
        ('{"version": 1, "findings": [{"file": 1}]}', "has no file of type str"),
    ],
)
def test_a_bad_baseline(text, says, check, project):
    if text:
        (project / "known.json").write_text(text)
        assert check(*WRITE)[0] == 2 and (project / "known.json").read_text() == text
    status, printed = check(*READ)
    assert status == 2 and "known.json" in printed and says in printed
