import collections
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from ..._internals.stacks import Stack
from ..._program.elements import READS, WRITES, Access, element_access, single_element
from ..._program.ir import Op, Program, Value
from ..rule import Fault, Rule
from ..thresholds import Thresholds

_ASSEMBLES = {"stack", "concatenate", "pad", *WRITES}
_TRANSPOSED_READS = {"pad", "stack"}
_OF_REFERENCES = {"get", "swap", "addupdate"}
_CANDIDATES = READS | WRITES | _TRANSPOSED_READS | _OF_REFERENCES
_UNPACKS = {"UNPACK_SEQUENCE", "UNPACK_EX", "CALL_FUNCTION_EX", "LIST_EXTEND"}
# With more operations than this between two reads, the loop is about those, not about the array.
_TIGHT_LOOP = 10


class ElementLoop(NamedTuple):
    """One expression that is run for element after element."""

    ops: list[Op]
    shape: tuple[int, ...]
    elements: int


def _access(op: Op) -> Access | None:
    if op.name not in _CANDIDATES:
        return None
    avals, vmaps = [v.aval for v in op.eqn.invars], op.vmaps
    if op.name in _OF_REFERENCES:
        part = op.eqn.outvars[0].aval if op.name == "get" else avals[1]
        access = Access(op.shapes[0], 1) if part.size == 1 else None
    elif op.name in _TRANSPOSED_READS:
        shape = op.eqn.outvars[0].aval.shape
        piece = [1 if op.params.get("axis") == i else n for i, n in enumerate(shape)]
        access = single_element(shape, op.shapes[0] if op.name == "pad" else piece, vmaps)
    else:
        access = element_access(op.name, avals, op.params, vmaps)
    if access is None or not op.stack.is_indexing:
        return None
    if op.name == "split" and not op.stack.is_in_jnp_split:
        return None  # ravel_pytree splits a vector into its scalar parameters
    return access


def _identity(value: Value, depth: int = 8) -> Hashable:
    """Equal for two indices that are computed in the same way from the same values."""
    op = value.producer
    if (number := value.number()) is not None:
        return number
    if op is None or depth == 0 or len(op.outputs) > 1 or len(op.inputs) > 3:
        return value
    return op.name, op.params.get("start_indices"), *(_identity(v, depth - 1) for v in op.inputs)


def _index(op: Op, result: Value | None) -> Hashable:
    if op.name == "slice":
        return op.params["start_indices"]
    if op.name == "pad":
        return op.params["padding_config"]
    if result and op.name in ("unstack", "split"):
        return op.outputs.index(result)
    if op.name.startswith("scatter"):
        return _identity(op.inputs[1])
    is_write = op.name in ("dynamic_update_slice", "swap", "addupdate")
    return op.params.get("tree"), *map(_identity, op.inputs[1 + is_write :])


def _row(op: Op) -> Hashable:
    """Which part of a larger array the operand is, as the `[i]` of `x[i][j]`."""
    path, value = [], op.inputs[0]
    while (source := value.producer) and (source.name in READS or source.name == "squeeze"):
        if source.name != "squeeze":
            path.append(_index(source, value))
        value = source.inputs[0]
    return tuple(path[:4])


def _scales_arrays(op: Op, value: Value, depth: int = 5) -> bool:
    """Whether an element is a coefficient of whole-array work, as in `gate[i] * layer(x)`."""
    for user in value.users:
        if user.name in _ASSEMBLES:
            continue
        if user.size > op.size:
            return True
        if depth and any(_scales_arrays(op, result, depth - 1) for result in user.outputs[:1]):
            return True
    return False


def is_unpacking(stack: Stack) -> bool:
    return any(frame.operation[0] in _UNPACKS for frame in stack.frames[:1])


def _visited(ops: list[Op], thresholds: Thresholds) -> int:
    """How many different elements an expression visits, or 0 if that is not a fault."""
    if ops[0].name == "stack" or ops[0].name in _OF_REFERENCES:
        is_stack = ops[0].name == "stack"
        elements = (
            sum(len(op.inputs) for op in ops) if is_stack else len({_index(op, None) for op in ops})
        )
        return elements if elements >= thresholds.scalar_elements else 0
    visits = [(op, i, v) for op in ops for i, v in enumerate(op.outputs) if v.users or v.escapes]
    if len(visits) < thresholds.scalar_elements:
        return 0
    rows = {op: _row(op) for op in ops}
    places = {(rows[op], i if len(op.outputs) > 1 else _index(op, v)) for op, i, v in visits}
    if len(places) < thresholds.scalar_elements:
        return 0
    is_long = len(places) >= thresholds.unrolled_steps
    if is_unpacking(ops[0].stack):  # a, b, c = parameters
        is_repeated = len(set(rows.values())) >= thresholds.scalar_elements
        return len(places) if is_long or is_repeated else 0
    op, _, middle = visits[len(visits) // 2]
    if op.name in READS and _scales_arrays(op, middle):
        uses = [v.users[0].position for _, _, v in visits if v.users]
        is_tight = max(uses) - min(uses) <= _TIGHT_LOOP * len(uses)
        return len(places) if is_long and is_tight else 0
    return len(places)


def element_loops(program: Program, thresholds: Thresholds) -> Iterator[ElementLoop]:
    groups = collections.defaultdict(list)
    for op in program.ops:
        if access := _access(op):
            is_derived = op.is_transposed and not op.stack.in_rule
            expression = frozenset(op.stack.frames), op.stack.jax_frames, op.name
            groups[expression, access.shape, is_derived].append(op)
    written = {
        ops[0].stack.frames[:1] for (_, _, is_derived), ops in groups.items() if not is_derived
    }
    for (_, shape, is_derived), ops in groups.items():
        # Report transposed reads only if the forward reads were removed as dead code. What they
        # were for is then unknown, so they get the higher threshold that coefficients have.
        if is_derived and ops[0].stack.frames[:1] in written:
            continue
        elements = _visited(ops, thresholds)
        if elements >= (thresholds.unrolled_steps if is_derived else 1):
            yield ElementLoop(ops, shape, elements)


def fault(
    name: str, shape: tuple[int, ...], count: int, op: Op | None = None, stack: Stack | None = None
) -> Fault:
    is_write = name in (*WRITES, "swap", "addupdate")
    verb, fix = ("reads", "x[indices]") if not is_write else ("writes", "x.at[indices].set")
    return Fault(
        rule=RULE,
        message=f"Python {verb} an array of shape {shape} one element at a time",
        hint=f"Work on the whole array: jnp.sum for sum, jax.vmap for a loop, {fix} for many "
        "elements at once, and lax.scan where each step needs the last.",
        count=count,
        op=op,
        stack=stack,
    )


def find(program: Program, thresholds: Thresholds) -> Iterator[Fault]:
    for ops, shape, elements in element_loops(program, thresholds):
        yield fault(ops[0].name, shape, elements, op=ops[0])


RULE = Rule(
    "scalar-indexing",
    "error",
    "Each element becomes operations of its own, so compile time and run time grow with the array.",
    find,
    is_about_source=True,
    tests_may_have=True,
    prevents_compiling=True,
    summary="Python indexes an array one element at a time.",
    failing="""
    def f(x):
        return sum(x[i] ** 2 for i in range(len(x)))

    report = jaxsafe.check(f, jnp.ones(64))
    """,
    fixed="""
    def f(x):
        return jnp.sum(x**2)

    report = jaxsafe.check(f, jnp.ones(64))
    """,
)
