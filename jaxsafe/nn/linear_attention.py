import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..arrays.basics import floating_dtype, floating_input, making_constants, positive, wide
from ..arrays.sharding import axes_of, partitioned, split_over
from .fusion import unfused_on_cpu
from .layer_norm import LayerNorm

# Pixels per step: on a CPU a block should fit the cache, and on an accelerator fill large kernels.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**12, 2**19
# Each block's pooled sums are as large as `heads * dim_head` of its pixels, 128 by default.
_MIN_BLOCK = 256
# The checkpoint name of the small statistics that the gradient saves. It recomputes the rest.
_SAVED = "jaxsafe_attention_statistic"


class LinearAttention(eqx.Module):
    """Attention over the pixels of an image, at a cost that is linear in their number, `n`.

    For each head, `q` is a softmax over features, times `dim_head**-0.5`; `k` is a softmax over
    pixels; and the result is `q @ (k.T @ (v / n))`. The heads are projected back to `dim` and
    normalised.

    ```python
    attend = jaxsafe.nn.LinearAttention(16, key=jax.random.key(0))
    assert attend(jnp.ones((2, 7, 5, 16))).shape == (2, 7, 5, 16)
    ```

    Args:
        dim: The number of channels.
        heads: The number of heads.
        dim_head: The features of each.
        channel_axis: -1 for `(..., H, W, C)`, or -3 for `(..., C, H, W)`.
        block_size: The number of pixels to process at once. The default depends on the platform.
        dtype: The dtype of the parameters. The result has that of the input.
        key: For the initial values.

    Attributes:
        to_qkv: The projection to `q`, `k` and `v`, in that order, each ordered by head.
        to_out: The projection from the heads back to `dim`.
        norm: The `LayerNorm` of the result.

    Raises:
        TypeError: If `dtype` is not a floating-point type.
        ValueError: If a size is not a positive integer, `channel_axis` is neither -1 nor -3, or
            `dtype` is float64 without `jax_enable_x64`.
    """

    to_qkv: eqx.nn.Linear
    to_out: eqx.nn.Linear
    norm: LayerNorm
    dim: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    dim_head: int = eqx.field(static=True)
    channel_axis: int = eqx.field(static=True)
    block_size: int | None = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        dim_head: int = 32,
        channel_axis: int = -1,
        *,
        block_size: int | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        self.dim, self.heads = positive("dim", dim), positive("heads", heads)
        self.dim_head = positive("dim_head", dim_head)
        if channel_axis not in (-1, -3):
            raise ValueError(
                f"channel_axis must be -1, for (..., H, W, C), or -3, for (..., C, H, W), "
                f"but is {channel_axis!r}."
            )
        self.channel_axis = channel_axis
        self.block_size = None if block_size is None else positive("block_size", block_size)
        dtype, hidden = floating_dtype(dtype), heads * dim_head
        with making_constants():
            first, second = jax.random.split(key)
            self.to_qkv = eqx.nn.Linear(dim, 3 * hidden, use_bias=False, dtype=dtype, key=first)
            self.to_out = eqx.nn.Linear(hidden, dim, dtype=dtype, key=second)
        self.norm = LayerNorm(dim, dtype=dtype)

    def __call__(
        self, x: Float[ArrayLike, "..."], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        """Attend over the pixels of each image.

        ```python
        attend = jaxsafe.nn.LinearAttention(16, channel_axis=-3, key=jax.random.key(0))
        assert attend(jnp.ones((16, 2, 3))).shape == (16, 2, 3)
        ```

        Args:
            x: Images of shape `(..., H, W, dim)`, or `(..., dim, H, W)` if `channel_axis` is -3.
            key: Ignored; `eqx.nn.Sequential` passes it.

        Returns:
            An array of the shape and dtype of `x`. No residual connection is added.

        Raises:
            TypeError: If `x` is not a floating-point array.
            ValueError: If it has fewer than three axes, or not `dim` channels on `channel_axis`.
        """
        x = floating_input("LinearAttention", x)
        if x.ndim < 3 or x.shape[self.channel_axis] != self.dim:
            wanted = f"H, W, {self.dim}" if self.channel_axis == -1 else f"{self.dim}, H, W"
            raise ValueError(
                f"LinearAttention expected shape (..., {wanted}), but got {x.shape}. "
                "Set channel_axis to where the channels are."
            )
        return self._apply(x) if x.size else x

    @jax.jit
    @jax.named_scope("jaxsafe.nn.LinearAttention")
    def _apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return partitioned(LinearAttention._attend, split_over(axes_of(x)), self, x)

    def _attend(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        x = jnp.moveaxis(x, self.channel_axis, -1)
        images = x.reshape(*x.shape[:-3], -1, self.dim)
        layer = jax.tree.map(lambda weight: weight.astype(wide(x.dtype)), self)
        # The blocked form has a fixed cost per image, about that of `dim_head` pixels.
        if images.shape[-2] <= 2 * self.dim_head:
            attended = _each_image(layer._directly, images)
        elif self.block_size or images.size <= _CPU_BLOCK * self.dim:
            attended = layer._blocked(self.block_size or _CPU_BLOCK, images)
        else:
            attended = lax.platform_dependent(
                images,
                cpu=functools.partial(layer._blocked, _CPU_BLOCK),
                default=functools.partial(layer._blocked, _ACCELERATOR_BLOCK),
            )
        return jnp.moveaxis(attended.reshape(x.shape), -1, self.channel_axis)

    def _blocked(self, at_once: int, x: Float[Array, "... n dim"]) -> Float[Array, "... n dim"]:
        """`_in_blocks` for any batch axes, with about `at_once` pixels per step on each device."""
        devices = _possible_shards(x)
        if devices == 1:  # one loop over the blocks of all the images moves no data
            return self._in_blocks(x.reshape(-1, *x.shape[-2:]), at_once).reshape(x.shape)
        # In a loop over a sharded batch every device would run every step. So vmap over the images,
        # and divide a device's `at_once` pixels among the images that it holds.
        images_each = math.ceil(math.prod(x.shape[:-2]) / devices)
        per_image = max(at_once // images_each, min(at_once, _MIN_BLOCK))
        return _each_image(lambda image: self._in_blocks(image[None], per_image)[0], x)

    def _bias_and_norm(self, projected: Array, dtype: Any) -> Array:
        if self.to_out.bias is not None:
            projected += jnp.broadcast_to(self.to_out.bias, projected.shape)
        return self.norm(projected).astype(dtype)

    def _directly(self, x: Float[Array, "n dim"]) -> Float[Array, "n dim"]:
        """The formula as written, for one small image."""
        n, weights = len(x), jnp.split(self.to_qkv.weight, 3)
        q, k, v = ((x.astype(w.dtype) @ w.T).reshape(n, self.heads, -1) for w in weights)
        context = jnp.einsum("nhd,nhe->hde", jax.nn.softmax(k, 0), v) * (self.dim_head**-0.5 / n)
        heads = jnp.einsum("hde,nhd->nhe", context, jax.nn.softmax(q, -1))
        return self._bias_and_norm(heads.reshape(n, -1) @ self.to_out.weight.T, x.dtype)

    def _in_blocks(
        self, x: Float[Array, "batch n dim"], at_once: int
    ) -> Float[Array, "batch n dim"]:
        """Attention in two passes over blocks of pixels, which never holds all of `q`, `k` or `v`.

        `v` is linear in `x`, so `softmax(k).T @ v` is `(softmax(k).T @ x) @ to_v.T`. The first
        pass, `pool`, computes `softmax(k).T @ x` block by block. `to_v` and `to_out` are then
        multiplied into that, which gives one small `context` matrix per image. The second pass,
        `attend`, computes `softmax(q) @ context`.
        """
        batch, n, dim = x.shape
        count = math.ceil(n / at_once)
        size = math.ceil(n / count)  # as even as can be, so that no block is all padding
        blocks = jnp.pad(x, ((0, 0), (0, count * size - n), (0, 0))).reshape(-1, size, dim)
        # For each block, how many pixels remain in its image. Any past that count are padding.
        remaining = jnp.tile(n - size * jnp.arange(count), batch) if count * size > n else None
        each_block = functools.partial(_map_blocks, together=at_once // size)
        to_q, to_k, to_v = jnp.split(self.to_qkv.weight, 3)

        def pool(block: Array, remaining: Array | None) -> tuple[Array, Array, Array]:
            block = block.astype(to_k.dtype)
            logits = to_k @ block.T
            if remaining is not None:
                logits = jnp.where(jnp.arange(size)[None] < remaining, logits, -jnp.inf)
            maximum = checkpoint_name(lax.stop_gradient(logits).max(1), _SAVED)
            weights = jnp.exp(logits - maximum[:, None])
            return maximum, weights.sum(1), weights @ block

        maxima, normalisers, sums = (
            part.reshape(batch, count, *part.shape[1:])
            for part in each_block(pool, blocks, remaining)
        )
        # Each block subtracted its own maximum. Rescale to the image's maximum, and normalise.
        scales = jnp.exp(maxima - maxima.max(1, keepdims=True))
        scales /= jnp.sum(scales * normalisers, 1, keepdims=True)
        pooled = jnp.sum(scales[..., None] * sums, 1)  # softmax(k).T @ x
        by_head = self.heads, self.dim_head
        context = jnp.einsum(
            "bhdc,hec,ohe->bhdo",
            pooled.reshape(batch, *by_head, dim),
            to_v.reshape(*by_head, dim),
            self.to_out.weight.reshape(dim, *by_head) * (self.dim_head**-0.5 / n),
        ).reshape(batch, -1, dim)

        def attend(block: Array, context: Array) -> Array:
            queries = _softmax_by_head(block.astype(to_q.dtype) @ to_q.T, self.heads)
            return self._bias_and_norm(unfused_on_cpu(queries @ context), x.dtype)

        attended = each_block(attend, blocks, jnp.repeat(context, count, 0))
        return attended.reshape(batch, -1, dim)[:, :n]


def _possible_shards(x: Array) -> int:
    """The most devices that `x` may be split over. The axes of a `shard_map` do not count."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty:  # XLA may still shard it, as under jit's in_shardings
        return jax.device_count()
    return math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)


def _each_image(fn: Callable[[Array], Array], x: Float[Array, "... n dim"]) -> Array:
    for _ in x.shape[:-2]:
        fn = jax.vmap(fn)
    return fn(x)


def _map_blocks(fn: Callable[..., Any], blocks: Array, extras: Any, together: int) -> Any:
    """Map over blocks, `together` at a time, keeping only their statistics for the gradient."""
    if len(blocks) <= together:
        return jax.vmap(fn)(blocks, extras)
    policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
    step = jax.checkpoint(lambda pair: fn(*pair), prevent_cse=False, policy=policy)
    return lax.map(step, (blocks, extras), batch_size=together if together > 1 else None)


def _per_head(reduce: Callable[[Array], Array], x: Float[Array, "n features"], heads: int) -> Array:
    """Reduce over each head's features, and repeat the result to the shape of `x`.

    Broadcasting would need an axis for the heads, with which `exp` is much slower on a CPU.
    """
    return jnp.repeat(reduce(x.reshape(len(x), heads, -1)), x.shape[1] // heads, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax_by_head(logits: Float[Array, "n features"], heads: int) -> Float[Array, "n features"]:
    return _softmax(logits, heads)


def _softmax(logits: Array, heads: int) -> Array:
    maximum = _per_head(
        lambda x: checkpoint_name(x.max(-1), _SAVED), lax.stop_gradient(logits), heads
    )
    weights = jnp.exp(logits - maximum)
    return weights * _per_head(lambda x: checkpoint_name(1 / x.sum(-1), _SAVED), weights, heads)


@_softmax_by_head.defjvp
def _softmax_jvp(heads: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The usual rule, written out to keep its reduction from fusing with the products around it.
    probs, (t,) = _softmax(primals[0], heads), tangents
    expected = _per_head(lambda x: unfused_on_cpu(x.sum(-1)), probs * t, heads)
    return probs, unfused_on_cpu(probs * (t - expected))
