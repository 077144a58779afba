"""The times at which an adaptive solve would end its steps, and nothing else of it."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .field import State, Time
from .method import Method

Rate = Callable[[Time, State], State]
_FIRST_STEP = 1 / 16  # of the whole


def step_times(
    how: Method, rate: Rate, t0: Time, t1: Time, y0: State, jumps: Array | None, most: int
) -> Float[Array, " most"]:
    """In order, and padded with infinities."""
    if isinstance(how.solver, diffrax.AbstractERK) and jumps is None:
        return _of_runge_kutta(how, rate, t0, t1, y0, most)
    solution: Any = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: rate(jnp.asarray(t), y)),
        how.solver,
        t0,
        t1,
        _FIRST_STEP * (t1 - t0),
        y0,
        saveat=diffrax.SaveAt(steps=True, fn=lambda t, *_: t),
        stepsize_controller=how.controller(jumps),
        adjoint=diffrax.ForwardMode(),
        max_steps=most,
        throw=False,
    )
    return solution.ts


def _of_runge_kutta(how: Method, rate: Rate, t0: Time, t1: Time, y0: State, most: int) -> Array:
    """The usual case in a small loop of its own, since `diffeqsolve` takes seconds to compile."""
    solver: Any = how.solver
    controller: Any = how.stepsize_controller
    tableau, stages = solver.tableau, solver.tableau.num_stages
    lower = np.zeros(0), *tableau.a_lower
    rows = np.array([np.pad(row, (0, stages - len(row))) for row in lower])
    nodes = np.array([tableau.c1, *tableau.c])
    exponent = -1 / solver.error_order(diffrax.ODETerm(lambda t, y, _: y))

    def combined(weights: Any, ks: Array) -> Array:
        column = jnp.asarray(weights, ks.real.dtype).reshape(-1, *[1] * (ks.ndim - 1))
        return jnp.sum(column * ks, 0)

    def attempt(carry: Any) -> Any:
        t, dt, y, count, times = carry
        end = jnp.where(abs(dt) < abs(t1 - t), t + dt, t1)
        dt = end - t

        def stage(ks: State, scanned: Any) -> tuple[State, None]:
            number, row, node = scanned
            at = jax.tree.map(lambda y, ks: y + combined(row, ks), y, ks)
            store = lambda ks, k: ks.at[number].set(dt.astype(k.real.dtype) * k)
            return jax.tree.map(store, ks, rate(t + node.astype(t.dtype) * dt, at)), None

        def relative_error(y: Array, new: Array, ks: Array) -> Array:
            scale = controller.atol + controller.rtol * jnp.maximum(abs(y), abs(new))
            error = abs(combined(tableau.b_error, ks)) / jnp.maximum(scale, 1e-30)
            return controller.norm(error).astype(t.dtype)

        empty = jax.tree.map(lambda y: jnp.zeros((stages, *y.shape), y.dtype), y)
        ks, _ = lax.scan(stage, empty, (np.arange(stages), rows, nodes))
        new = jax.tree.map(lambda y, ks: y + combined(tableau.b_sol, ks), y, ks)
        # The errors are added, so that no leaf is averaged away by a larger one.
        error = 2 * sum(jax.tree.leaves(jax.tree.map(relative_error, y, new, ks)))
        factor = jnp.where(jnp.isnan(error), 0.2, jnp.clip(0.9 * error**exponent, 0.2, 10))
        is_kept = error < 1
        t, y = jax.tree.map(lambda a, b: jnp.where(is_kept, a, b), (end, new), (t, y))
        times = times.at[count].set(jnp.where(is_kept, end, jnp.inf))
        return t, dt * factor, y, count + is_kept, times

    # A step that can no longer advance the time ends it, as where the derivative is NaN.
    smallest = jnp.finfo(t0.dtype).eps * abs(t1 - t0)
    goes_on = lambda c: (
        (c[0] != t1) & (c[3] < most) & (abs(c[1]) > smallest) & (c[0] + c[1] != c[0])
    )
    start = t0, _FIRST_STEP * (t1 - t0), y0, jnp.int32(0), jnp.full(most, jnp.inf, t0.dtype)
    return lax.while_loop(goes_on, attempt, start)[-1]
