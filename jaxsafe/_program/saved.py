"""What a program's forward pass keeps for its backward pass."""

import math
from typing import Any, NamedTuple

from .control_flow import Scan
from .ir import Op, Program, Value, shape_of


class Saved(NamedTuple):
    op: Op
    """The operation that made it; for a carry, the one that makes the next."""
    value: Value
    nbytes: int
    loop: Op | None
    """The outermost `scan` that stacks it."""


def bytes_of(aval: Any) -> int:
    return math.prod(shape_of(aval)) * getattr(getattr(aval, "dtype", None), "itemsize", 0)


def saved_values(program: Program) -> list[Saved]:
    """The values that forward operations make and transposed ones use, without the arguments."""
    stacked: dict[Value, Saved] = {}
    scans = [op for op in program.ops if op.name == "scan" and op.bodies and not op.is_transposed]
    carried = {}
    for loop in scans:
        body, scan = loop.bodies[0], Scan(loop.eqn)
        for old, new in zip(scan.split(body.inputs)[1], scan.split_results(body.outputs)[0]):
            carried[old] = new.producer or loop
    for loop in scans:  # outer ones first
        _, ys = Scan(loop.eqn).split_results(list(zip(loop.outputs, loop.eqn.outvars)))
        for value, var in ys:
            if maker := value.producer or carried.get(value):
                stacked.setdefault(value, Saved(maker, value, bytes_of(var.aval), loop))
    made = {value: None for op in program.ops for value in op.outputs} | dict.fromkeys(stacked)
    saved = []
    for value in made:
        maker = value.producer or carried.get(value)
        if maker and not maker.is_transposed and any(user.is_transposed for user in value.users):
            saved.append(stacked.get(value) or Saved(maker, value, bytes_of(value.type), None))
    return saved
