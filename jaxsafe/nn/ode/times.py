"""Validate times. Bad ones raise on the host; on the device they set a flag for the status."""

import math
import numbers
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ...arrays.basics import describe, making_constants
from .field import Time

# A computed time, such as the end of a linspace, may be out of range by this relative error.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def _is_real(array: Any) -> bool:
    return any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer))


def end(name: str, value: Any) -> float | Time:
    """`t0` or `t1` as a finite Python float, or as the JAX scalar that it is."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 and _is_real(value):
        value = value if isinstance(value, jax.Array) else value.item()
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, but got {describe(value)}.")
    if isinstance(value, jax.Array):
        return value
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, but is {value}.")
    return float(value)


def check_resolution(t0: float | Time, t1: float | Time, dtype: np.dtype) -> None:
    """Raise if rounding the times to `dtype` changes the interval's length by more than 1%."""
    if isinstance(t0, float) and isinstance(t1, float):
        with np.errstate(over="ignore"):
            start, stop = np.array([t0, t1], dtype).tolist()
        if not math.isclose(stop - start, t1 - t0, rel_tol=1e-2):
            raise ValueError(
                f"In {dtype}, the dtype of the state, t0={t0} and t1={t1} are {stop - start} "
                "apart. Count the time from t0, or use float64."
            )


def saved(ts: Any, t0: float | Time, t1: float | Time) -> Float[Array, " times"]:
    """`ts` as a vector on the device. Its values are checked only if they are given on the host."""
    is_on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ts))
    with making_constants():
        ts = jnp.asarray(ts) if is_on_device else np.asarray(ts)
    if ts.ndim != 1 or not ts.size or not _is_real(ts):
        raise ValueError(
            f"ts must be a vector of one or more real times, but got {describe(ts)}. "
            "For a vector per sample, use jax.vmap."
        )
    if is_on_device:
        return ts
    ts, shown = ts if ts.dtype.kind == "f" else ts.astype(float), reprlib.repr(ts.tolist())
    if not np.isfinite(ts).all():
        raise ValueError(f"ts must be finite, but is {shown}.")
    if (np.diff(ts) < 0).any() and (np.diff(ts) > 0).any():
        raise ValueError(f"ts must be increasing or decreasing, but is {shown}. Sort it.")
    if isinstance(t0, float) and isinstance(t1, float):
        slack = _ROUNDING * max(abs(t0), abs(t1))
        if (outside := ts[(ts < min(t0, t1) - slack) | (ts > max(t0, t1) + slack)]).size:
            raise ValueError(
                f"ts must lie between t0={t0} and t1={t1}, but holds {outside[0]}. "
                "Give the NeuralODE a t0 and a t1 that cover it."
            )
    return jax.device_put(ts)


def in_order(t0: Time, t1: Time, ts: Array) -> tuple[Array, Bool[Array, ""], Bool[Array, ""]]:
    """`ts` from `t0` towards `t1`, whether that reversed it, and whether it is valid."""
    low, high = jnp.minimum(t0, t1), jnp.maximum(t0, t1)
    is_reversed = jnp.where(t0 < t1, ts[0] > ts[-1], ts[0] < ts[-1])
    ts = jnp.where(is_reversed, ts[::-1], ts)
    slack = _ROUNDING * jnp.maximum(abs(low), abs(high))
    is_inside = (ts >= low - slack) & (ts <= high + slack)
    is_sorted = jnp.where(t0 < t1, ts[1:] >= ts[:-1], ts[1:] <= ts[:-1])
    # Clamp the times that rounding put outside, but keep their gradients, as `clip` would not.
    constant = jax.lax.stop_gradient
    ts = jnp.where(ts < low, ts - constant(ts) + constant(low), ts)
    ts = jnp.where(ts > high, ts - constant(ts) + constant(high), ts)
    return ts, is_reversed, is_inside.all() & is_sorted.all()
