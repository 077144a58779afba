"""Tell a test's look at its results from a fault of the code under test."""

import ast
import functools
import linecache
import os
from collections.abc import Container

from .._program.locate import user_frame
from ..checker.rule import Fault


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return name.startswith("assert")  # np.testing, chex and unittest alike
    return isinstance(node, ast.Assert)


@functools.lru_cache(maxsize=256)
def _asserting_lines(file: str) -> frozenset[int]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return frozenset()
    spans = (vars(node) for node in nodes if _is_assertion(node))
    return frozenset(n for span in spans for n in range(span["lineno"], span["end_lineno"] + 1))


def is_a_tests_own(test_files: Container[str], fault: Fault) -> bool:
    """Whether an eager read or loop is part of an assertion, or of `np.testing` itself."""
    frame = user_frame(fault.where)
    is_eager = fault.rule.tests_may_have and fault.runs is None
    if not is_eager or frame is None:
        return False
    beneath = fault.where.frames[: fault.where.frames.index(frame)]
    if any(os.path.join("numpy", "testing", "") in inner.file for inner in beneath):
        return True
    is_test_code = frame.file in test_files or os.path.basename(frame.file) == "conftest.py"
    return is_test_code and frame.line in _asserting_lines(frame.file)
