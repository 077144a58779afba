import dataclasses
import math
from collections.abc import Iterator

from ..._internals.stacks import Stack
from ..._program.elements import WRITES
from ..._program.ir import Op, Program, Value
from ..._program.loops import is_loop, trip_count
from ...report.units import counted, size
from .. import costs
from ..rule import Fault, Rule

# An update is small if it writes at most this share of the array.
_SMALL = 1 / 8
_SMALLEST_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class SmallUpdate:
    """An argument that a program returns with a little of it changed."""

    shape: tuple[int, ...]
    nbytes: int
    changed_bytes: int
    stack: Stack


def _writes(value: Value, steps: int = 1) -> Iterator[tuple[Op, int]]:
    """Each write into a value or its updated versions, with the elements that it sets in all."""
    pending = [value]
    while pending:
        value = pending.pop()
        for op in value.users:
            if op.name in WRITES and op.inputs[0] is value:
                update = op.shapes[1 if op.name == "dynamic_update_slice" else 2]
                yield op, steps * math.prod(update)
                pending += op.outputs
            elif is_loop(op) and op.bodies:  # the value is the loop's carry
                body = op.bodies[-1]
                carried = body.inputs[op.inputs.index(value) - len(op.inputs)]
                yield from _writes(carried, steps * (trip_count(op) or 1))


def small_updates(program: Program) -> Iterator[SmallUpdate]:
    signature = lambda value: (getattr(value.type, "shape", ()), getattr(value.type, "dtype", None))
    returned = set(map(signature, program.outputs))
    for value in program.inputs:
        shape, dtype = signature(value)
        if dtype is None or (shape, dtype) not in returned:
            continue
        nbytes = math.prod(shape) * dtype.itemsize
        writes = list(_writes(value)) if nbytes >= _SMALLEST_BYTES else []
        changed = sum(elements for _, elements in writes) * dtype.itemsize
        if any(op.outputs[0].escapes for op, _ in writes) and changed <= _SMALL * nbytes:
            yield SmallUpdate(shape, nbytes, changed, writes[0][0].stack)


def fault(updates: list[SmallUpdate], calls: int, stack: Stack, is_eager: bool) -> Fault:
    nbytes, changed = sum(u.nbytes for u in updates), sum(u.changed_bytes for u in updates)
    what = f"an array of shape {updates[0].shape} is"
    if len(updates) > 1:
        what = f"{len(updates):,} arrays are"
    donate = "donate the buffer: donate_argnums for jax.jit, or donate= for eqx.filter_jit."
    return Fault(
        rule=RULE,
        message=f"{what} copied whole ({size(nbytes)}) to change {size(changed)}",
        hint=f"Do the update in a jitted function, and {donate}"
        if is_eager
        else f"To update it in place, {donate}",
        stack=stack,
        count=calls,
        runs=f"on {counted(calls, 'call')}",
        cost=calls * nbytes * costs.COPIED_BYTE,
    )


RULE = Rule(
    "buffer-copy",
    "warning",
    "XLA may not overwrite an argument that was not donated, so it needs the memory twice.",
    is_advisory=True,
    is_profiled=True,
    summary="A large argument is copied at each step to change a little of it.",
    failing="""
    store = jax.jit(lambda buffer, slot: buffer.at[slot].set(1.0))
    buffer = jnp.zeros((40_000, 64))
    for slot in range(10):
        buffer = store(buffer, slot)
    """,
    fixed="""
    store = jax.jit(lambda buffer, slot: buffer.at[slot].set(1.0), donate_argnums=0)
    buffer = jnp.zeros((40_000, 64))
    for slot in range(10):
        buffer = store(buffer, slot)
    """,
)
