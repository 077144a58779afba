"""A fixed number of steps, in a loop whose length the compiler knows."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .field import Field, State, Time
from .method import Method
from .solution import ODEStatus
from .unrolled import unrolled


def solve(
    how: Method,
    field: Field,
    parameters: list[Array],
    t0: Time,
    t1: Time,
    y0: State,
    ts: Float[Array, " times"] | None,
) -> tuple[State, Int[Array, ""], Int[Array, ""], Int[Array, ""]]:
    """As `adaptive.solve`. The states at `ts` come from the solver's own interpolation."""
    steps = how.steps
    assert steps is not None
    outcome = jnp.int32(ODEStatus.SUCCESSFUL), jnp.int32(steps), jnp.int32(0)
    grid = jnp.linspace(t0, t1, steps + 1)
    solver, term = unrolled(how.solver), diffrax.ODETerm(field)
    start = solver.init(term, grid[0], grid[1], y0, parameters)

    def body(carry: tuple[State, Any], times: tuple[Time, Time]) -> tuple[tuple[State, Any], Any]:
        y, _, dense, state, _ = solver.step(term, *times, carry[0], parameters, carry[1], False)
        return (y, state), None if ts is None else dense

    if isinstance(how.adjoint, diffrax.RecursiveCheckpointAdjoint):
        body = jax.checkpoint(body, prevent_cse=False)
    (y1, _), dense = lax.scan(body, (y0, start), (grid[:-1], grid[1:]))
    if ts is None:
        return y1, *outcome

    def at(t: Time) -> State:
        # The step that contains `t`, in either direction of time.
        i = jnp.sum((t - grid[1:-1]) * jnp.sign(t1 - t0) > 0)
        piece = jax.tree.map(lambda stacked: stacked[i], dense)
        return solver.interpolation_cls(t0=grid[i], t1=grid[i + 1], **piece).evaluate(t)

    return jax.vmap(at)(ts), *outcome
