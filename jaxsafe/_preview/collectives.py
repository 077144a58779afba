"""The collectives of a compiled program, and those among them that undo a batch's sharding."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from .._internals.hlo import Instruction
from ..checker.rule import Fault
from ..checker.rules import all_gather
from ..report.preview import Collective
from .dataflow import Dataflow, Value, results
from .lines import Lines
from .peak import argument_number

# A gather that is a smaller share of the program's memory is not worth a change.
_NEGLIGIBLE = 1e-3


@dataclasses.dataclass
class Batch:
    """Which of a call's arrays are data, as opposed to weights and an optimiser's state.

    Attributes:
        arrays: Their positions among the call's arrays.
        shard_of: For each card, the number of the part of the batch that it holds.
        weight_shapes: The sorted sizes of the others, whole and as one layer of a stack.
    """

    arrays: set[int]
    shard_of: list[int]
    weight_shapes: set[tuple[int, ...]]

    @classmethod
    def of(
        cls, arguments: list[list[Any]], shardings: Sequence[Any], wrt: Sequence[int]
    ) -> "Batch":
        """The last argument that is not differentiated, and each other with as many samples."""
        numbers = itertools.count()
        groups = [{next(numbers): array for array in arrays} for arrays in arguments]
        samples = [_samples(group, shardings) for group in groups]
        uniform = [i for i, count in enumerate(samples) if count]
        others = [i for i in uniform if i not in (wrt or (0,))]
        if not any(_has_axes(a) for group in arguments[1:] for a in group) or len(wrt) > 1:
            others = others or uniform[-1:]
        is_sharded = lambda i: any(_split_axis(shardings[n]) is not None for n in groups[i])
        last = (list(filter(is_sharded, others)) or others)[-1:]
        data = {n for i in others if last and samples[i] == samples[last[0]] for n in groups[i]}
        shapes = [a.shape for group in groups for n, a in group.items() if n not in data]
        layers = {_sizes(shape[first:]) for shape in shapes for first in (0, 1)}
        return cls(data, _shard_of([shardings[n] for n in sorted(data)]), layers)


def _has_axes(array: Any) -> bool:
    return bool(array.shape) and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """The same whichever way XLA has transposed an array."""
    return tuple(sorted(size for size in shape if size > 1))


def _split_axis(sharding: Any) -> int | None:
    return next((i for i, axes in enumerate(getattr(sharding, "spec", ())) if axes), None)


def _samples(arrays: dict[int, Any], shardings: Sequence[Any]) -> int | None:
    """The size of the first sharded axis, or else of the first, if the arrays agree on it."""
    axes = {n: _split_axis(shardings[n]) for n, array in arrays.items() if _has_axes(array)}
    sharded = {arrays[n].shape[axis] for n, axis in axes.items() if axis is not None}
    sizes = sharded or {arrays[n].shape[0] for n in axes}
    return sizes.pop() if len(sizes) == 1 else None


def _shard_of(shardings: Sequence[Any]) -> list[int]:
    for sharding in shardings:
        if (axis := _split_axis(sharding)) is not None:
            mesh, names = sharding.mesh, np.atleast_1d(sharding.spec[axis])
            sizes = [size if name in names else 1 for name, size in mesh.shape.items()]
            shards = np.arange(math.prod(sizes)).reshape(sizes)
            return np.broadcast_to(shards, mesh.axis_sizes).ravel().tolist()
    return []


def _instructions(flow: Dataflow) -> Iterator[Instruction]:
    for outer, _ in flow.module.walk():
        yield from (i for i in (outer, *flow.module.inside(outer)) if i.collective)


def collectives(flow: Dataflow, lines: Lines) -> tuple[Collective, ...]:
    found = []
    for instruction in _instructions(flow):
        assert instruction.collective
        around = list(lines.around(instruction))
        nbytes = lambda values: sum(value.nbytes for value in values)
        place = lines.place(instruction)
        found.append(
            Collective(
                kind=instruction.collective,
                bytes=max(nbytes(results(instruction)), nbytes(flow.operands(instruction))),
                file=place.file,
                line=place.line,
                count=math.prod(i.trip_count for i in around if i.trip_count is not None),
                frequency=lines.frequency(around),
                phase="backward" if lines.is_transposed(instruction) else "forward",
            )
        )
    return tuple(sorted(found, key=lambda one: -one.bytes * one.count))


def gathered_batches(
    flow: Dataflow, lines: Lines, batch: Batch, cards: int, smallest: int, memory: int
) -> Iterator[Fault]:
    """Gathers of what depends on the data, over all the cards among which that is shared out."""
    gathers = (i for i in _instructions(flow) if i.collective == "all-gather")
    values = [value for gather in gathers for value in results(gather)]
    is_data = lambda v: (
        v.instruction.computation == flow.module.entry
        and argument_number(v.instruction) in batch.arrays
    )
    is_reduction = lambda v: v.instruction.collective in ("all-reduce", "reduce-scatter")
    from_data, reduced = flow.depending_on(values, is_data, is_reduction)

    def is_batch(value: Value, group: Sequence[int]) -> bool:
        array = value.array
        if not array or value not in from_data:
            return False
        if array.nbytes < max(smallest, _NEGLIGIBLE * memory):
            return False
        if value in reduced and _sizes(array.shape) in batch.weight_shapes:
            return False  # a gradient, or the weights that it has updated
        shards = {batch.shard_of[card] for card in group} if batch.shard_of else set()
        return len(group) == cards or (len(shards) > 1 and shards == set(batch.shard_of))

    for value in values:
        group = value.instruction.first_group or range(cards)
        if value.array and is_batch(value, group):
            fault = all_gather.fault(value.array.shape, value.array.nbytes, len(group))
            yield lines.at(value.instruction, fault)
