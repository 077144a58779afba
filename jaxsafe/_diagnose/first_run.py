"""The run that every diagnosis makes: with probes of indexing, and TF32 that can be switched on."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._internals.stacks import Frame
from .._program.interpreter import Cell, Interpreter, Tree
from .._program.ir import Op
from .._program.locate import user_frame
from .._program.trace import is_floating
from ..checker.rule import Fault
from ..checker.rules import matmul_precision
from ..repair.causes import cause_of
from . import indices
from .subject import Subject, rows_of

CAUSE = "cause"


def _may_use_tf32(op: Op) -> bool:
    if op.name not in ("dot_general", "conv_general_dilated"):
        return False
    precision = op.params["precision"]
    is_default = precision is None or precision == (lax.Precision.DEFAULT,) * 2
    if not is_default or any(atom.aval.dtype != np.float32 for atom in op.eqn.invars):
        return False
    if op.name == "dot_general":  # a product with a vector does not go to the tensor cores
        free = lambda shape, *taken: math.prod(
            n for i, n in enumerate(shape) if i not in sum(map(tuple, taken), ())
        )
        return min(map(free, op.shapes, *op.params["dimension_numbers"])) > 1
    return True


class _Probed(Interpreter):
    def __init__(self, tree: Tree, is_derived: bool, emulates_tf32: bool):
        super().__init__(tree)
        ops = [node.op for node in tree.nodes if not node.bodies]
        self._probes = {op: indices.probes_of(op, is_derived) for op in ops}
        keys = [(op, kind) for op in ops for kind in self._probes[op]]
        keys += [(op, CAUSE) for op in ops if op.name == "or" and cause_of(op.scopes)]
        self.rows = {key: i for i, key in enumerate(keys)}
        # A product and its transposes share a line, and are switched together.
        self.products: dict[Frame | None, list[Op]] = {}
        for op in filter(_may_use_tf32, ops if emulates_tf32 else ()):
            self.products.setdefault(user_frame(op.stack), []).append(op)
        self._switch = {op: i for i, ops in enumerate(self.products.values()) for op in ops}
        self.is_rounded: Any = None

    def primitive(self, op: Op, inputs: list[Cell]) -> list[Cell]:
        operands, changes = [cell.value for cell in inputs], {}
        for kind in self._probes[op]:
            indices.probe(self, op, kind, operands)
        if (op, CAUSE) in self.rows:
            self.record((op, CAUSE), jnp.any(operands[1]))
        if op in self._switch:
            is_rounded = self.is_rounded[self._switch[op]]
            operands = [jnp.where(is_rounded, lax.reduce_precision(x, 8, 10), x) for x in operands]
            changes["precision"] = (lax.Precision.HIGHEST,) * 2  # or a GPU would round in both runs
        return list(map(Cell, self.bind(op, operands, **changes)))


class FirstRun:
    """Runs a subject once. `rows` has what its probes recorded, and `results` what it returned."""

    def __init__(self, subject: Subject, is_derived: bool = False, emulates_tf32: bool = False):
        self._subject = subject
        probed = self._probed = _Probed(subject.tree, is_derived, emulates_tf32)

        def run(cells: list[Cell], is_rounded: Any) -> Any:
            probed.is_rounded = is_rounded
            results, table = probed.run(cells)
            return [cell.value for cell in results], table

        self._run = subject.compiled(run)
        self.results, table = self._with_tf32([])
        self.rows = rows_of(probed, table)

    def _with_tf32(self, lines: list[int]) -> Any:
        return self._run(np.isin(np.arange(len(self._probed.products)), lines))

    def _floats(self, results: list[Any]) -> Iterator[tuple[int, np.ndarray]]:
        for i, result in enumerate(results):
            if is_floating(result):
                is_whole = getattr(result, "is_fully_addressable", True)
                yield i, np.asarray(result if is_whole else result.addressable_data(0))

    @functools.cached_property
    def is_finite(self) -> bool:
        return all(np.isfinite(x).all() for _, x in self._floats(self.results))

    def _change(self, lines: list[int]) -> tuple[float, bool]:
        """How far TF32 on some lines moves the results or the gradient, and whether it is that."""
        squares = np.zeros((2, 2))
        scalars = [0.0]
        rounded = self._floats(self._with_tf32(lines)[0])
        for (i, exact), (_, other) in zip(self._floats(self.results), rounded):
            wide = np.complex128 if exact.dtype.kind == "c" else np.float64
            exact, other = exact.astype(wide).ravel(), other.astype(wide).ravel()
            is_gradient = i >= self._subject.first_gradient
            distance = np.linalg.norm(other - exact) if np.isfinite(other).all() else np.inf
            if exact.size == 1 and not is_gradient:
                # A mean that happens to be near zero moves by much of itself, and by nothing.
                scalars.append(distance / max(abs(exact.item()), 1))
            else:
                squares[int(is_gradient)] += distance**2, np.linalg.norm(exact) ** 2
        moved, whole = squares.T
        of_results, of_gradient = np.sqrt(moved / np.where(whole, whole, np.inf))
        of_results = max(np.nan_to_num(of_results, nan=np.inf), *scalars)
        return max(of_results, of_gradient), bool(of_gradient > of_results)

    def precision_faults(self, least: float) -> Iterator[Fault]:
        groups = list(self._probed.products.values())
        lines = list(range(len(groups)))
        if not lines or not self.is_finite:
            return
        with np.errstate(all="ignore"):
            change, is_gradient = self._change(lines)
            while change >= least and len(lines) > 1:  # keep the half that matters more
                halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
                lines = max(halves, key=lambda half: self._change(half)[0])
        if change >= least:
            yield matmul_precision.fault(groups[lines[0]][0], change, is_gradient)
