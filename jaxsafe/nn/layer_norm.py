import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..arrays.basics import (
    floating_dtype,
    floating_input,
    is_integer,
    making_constants,
    positive,
    wide,
)
from .fusion import distinct_on_cpu

_MIN_SIZE_TO_RECOMPUTE = 2**18  # elements; the temporaries of a smaller array fit in the cache


class LayerNorm(eqx.Module):
    """`weight * (x - mean) / sqrt(variance + eps) + bias`, over the channel axis.

    ```python
    y = jaxsafe.nn.LayerNorm(4)(jnp.array([1.0, 2.0, 3.0, 4.0]))
    assert jnp.allclose(y[0], -1.341635)
    ```

    Args:
        dim: The number of channels.
        eps: Added to the variance.
        channel_axis: Where the channels are. Count from the end to allow any leading batch axes.
        use_bias: Whether to have a `bias`; otherwise it is `None`.
        correction: The variance divides by `dim - correction`. Julia's `var` has 1.
        dtype: The dtype of the parameters. The result has that of the input.

    Attributes:
        weight: The scale of each channel; ones at first.
        bias: The offset of each channel; zeros at first, or `None`.

    Raises:
        TypeError: If `dtype` is not a floating-point type.
        ValueError: If `dim` is not a positive integer, `eps` is negative or not finite,
            `channel_axis` is not an integer, `correction` is not from 0 to below `dim`, or `dtype`
            is float64 without `jax_enable_x64`.
    """

    weight: Float[Array, " dim"]
    bias: Float[Array, " dim"] | None
    dim: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    channel_axis: int = eqx.field(static=True)
    correction: float = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        eps: float = 1e-5,
        channel_axis: int = -1,
        *,
        use_bias: bool = False,
        correction: float = 0,
        dtype: Any = None,
    ):
        self.dim = positive("dim", dim)
        if not isinstance(eps, numbers.Real) or not 0 <= eps < math.inf:
            raise ValueError(f"eps must be a finite number, 0 or more, but is {eps!r}.")
        if not is_integer(channel_axis):
            raise ValueError(f"channel_axis must be an integer, but is {channel_axis!r}.")
        if not isinstance(correction, numbers.Real) or not 0 <= correction < dim:
            raise ValueError(
                f"correction must be from 0 to below dim={dim}, but is {correction!r}."
            )
        self.eps, self.channel_axis, self.correction = float(eps), channel_axis, float(correction)
        with making_constants():
            self.weight = jnp.ones(dim, floating_dtype(dtype))
            self.bias = jnp.zeros_like(self.weight) if use_bias else None

    def __call__(
        self, x: Float[ArrayLike, "..."], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """Normalise `x` over its channel axis.

        ```python
        norm = jaxsafe.nn.LayerNorm(2, eps=0)
        assert jnp.allclose(norm(jnp.array([3.0, 7.0])), jnp.array([-1.0, 1.0]))
        ```

        Args:
            x: An array with `dim` channels on `channel_axis`. Every other axis is a batch axis.
            key: Ignored; `eqx.nn.Sequential` passes it.

        Returns:
            An array of the shape and dtype of `x`.

        Raises:
            TypeError: If `x` is not a floating-point array.
            ValueError: If it does not have `dim` channels on `channel_axis`.
        """
        x, axis = floating_input("LayerNorm", x), self.channel_axis
        if not -x.ndim <= axis < x.ndim or x.shape[axis] != self.dim:
            raise ValueError(
                f"LayerNorm expected {self.dim} channels on axis {axis}, but got shape {x.shape}. "
                "Set channel_axis to where they are."
            )
        return self._apply(x)

    @jax.jit
    @jax.named_scope("jaxsafe.nn.LayerNorm")
    def _apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        dtype, axis = wide(x.dtype), self.channel_axis % x.ndim
        others = [i for i in range(x.ndim) if i != axis]
        weight = jnp.expand_dims(self.weight.astype(dtype), others)
        normalise = functools.partial(_normalise, axis, self.dim - self.correction, self.eps)
        y = normalise(x.size >= _MIN_SIZE_TO_RECOMPUTE, x.astype(dtype), weight)
        if self.bias is not None:
            y += jnp.expand_dims(self.bias.astype(dtype), others)
        return y.astype(x.dtype)


def _copies(small: Array, recompute: bool) -> Iterator[Array]:
    """Copies of a small array that XLA cannot tell are equal; if not `recompute`, the array itself.

    XLA's CPU backend writes to memory any full-size value that two reductions share, even a
    broadcast. If each use takes its own copy of the statistics, the reductions share only the
    input, and each recomputes what it needs inside its fused loop.
    """
    while True:
        small = distinct_on_cpu(small) if recompute else small
        yield small


def _statistics(
    axis: int, divisor: float, eps: float, recompute: bool, x: Array
) -> tuple[Iterator[Array], Iterator[Array]]:
    """`_copies` of the mean, and of `1 / sqrt(variance + eps)`."""
    # Two passes: mean(x**2) - mean(x)**2 cancels badly when the mean is large and the spread small.
    mean = _copies(x.mean(axis, keepdims=True), recompute)
    variance = jnp.sum((x - next(mean)) ** 2, axis, keepdims=True) / divisor
    return mean, _copies(lax.rsqrt(variance + eps), recompute)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _normalise(
    axis: int, divisor: float, eps: float, recompute: bool, x: Array, weight: Array
) -> Array:
    mean, scale = _statistics(axis, divisor, eps, recompute, x)
    return (x - next(mean)) * next(scale) * weight


@_normalise.defjvp
def _normalise_jvp(
    axis: int,
    divisor: float,
    eps: float,
    recompute: bool,
    primals: tuple[Array, Array],
    tangents: tuple[Array, Array],
) -> tuple[Array, Array]:
    # With z = (x - mean) * scale, the tangent of z * weight is
    #     weight * scale * (t - mean(t) - z * sum(t * z) / divisor) + z * t_weight.
    # It is multiplied out, and z is recomputed at each use, so that no two terms share a full-size
    # value, here or in the transpose that gives the gradient. See `_copies`.
    (x, weight), (t, t_weight) = primals, tangents
    mean, scale = _statistics(axis, divisor, eps, recompute, x)
    gain = _copies(weight, recompute)

    def standardised() -> Array:
        return (x - next(mean)) * next(scale)

    def scaled(sums: Array, count: float) -> Array:
        return sums * (next(scale) / count) * next(gain)

    mean_term = scaled(t.sum(axis, keepdims=True), x.shape[axis])
    variance_term = scaled(jnp.sum(t * standardised(), axis, keepdims=True), divisor)
    from_x = t * next(scale) * next(gain) - mean_term - variance_term * standardised()
    return standardised() * next(gain), from_x + standardised() * t_weight
