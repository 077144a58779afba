import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..arrays.basics import describe, floating_input, on_device, wide
from ..arrays.lookup import classify
from ..arrays.one_hot import OneHot


def cross_entropy(
    logits: Float[ArrayLike, "*batch classes"],
    targets: OneHot | ArrayLike,
    *,
    label_smoothing: float | Float[Array, ""] = 0.0,
    padding: int | None = None,
) -> Float[Array, " *batch"]:
    """The loss `-sum(t * log_softmax(logits))` of each example.

    With smoothing `s` over `C` classes, `t = (1 - s) * targets + s / C`.

    ```python
    losses = jaxsafe.nn.cross_entropy(jnp.zeros((3, 4)), jnp.array([0, 3, -1]), padding=-1)
    assert jnp.allclose(losses, jnp.array([1.386294, 1.386294, 0.0]))
    ```

    Args:
        logits: Scores, with the classes last.
        targets: Integer classes of shape `batch`; or a `OneHot`, or probabilities, of the shape of
            `logits`. A class out of range raises on the host, and gives NaN on the device.
        label_smoothing: From 0 to 1.
        padding: An integer target that gives 0 and no gradient. A `OneHot` has its own.

    Returns:
        One loss per example, in the dtype of `logits`. It is computed in float32 at least.

    Raises:
        TypeError: If `logits` is not a floating-point array, or targets of shape `batch` are not
            integers.
        ValueError: If the shapes do not match, a class on the host is out of range, a Python
            `label_smoothing` is outside 0 to 1, or `padding` is given with probabilities or
            differs from a `OneHot`'s.
    """
    logits = floating_input("cross_entropy", logits)
    if isinstance(label_smoothing, numbers.Real) and not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but is {label_smoothing}.")
    given: Any = targets if hasattr(targets, "shape") else np.asarray(targets)
    if logits.ndim and given.shape == logits.shape[:-1] and not isinstance(given, OneHot):
        given = OneHot(given, logits.shape[-1], padding=padding)
    if not logits.ndim or given.shape != logits.shape or getattr(given, "class_axis", -1) != -1:
        raise ValueError(
            f"For logits of shape {logits.shape}, cross_entropy expected integer targets of shape "
            f"{logits.shape[:-1]} or targets of that same shape, but got {describe(given)}."
        )
    if padding is not None and getattr(given, "padding", None) != padding:
        raise ValueError(
            f"padding={padding} applies to integer targets, but got {describe(given)}. "
            "Declare it in onehot(...) instead."
        )
    is_smoothed = isinstance(label_smoothing, jax.Array) or label_smoothing != 0
    smoothing = on_device(label_smoothing) if is_smoothed else None
    return _loss(logits, given if isinstance(given, OneHot) else on_device(given), smoothing)


@jax.jit
@jax.named_scope("jaxsafe.nn.cross_entropy")
def _loss(logits: Array, targets: OneHot | Array, smoothing: Array | None) -> Array:
    # The negative log-likelihood of each class.
    nll = -jax.nn.log_softmax(logits.astype(wide(logits.dtype)))
    if isinstance(targets, OneHot):
        ids, is_padding, is_invalid = classify(
            targets.indices, targets.num_classes, targets.padding
        )
        picked = jnp.take_along_axis(nll, ids[..., None], -1, mode="fill", fill_value=0)
        losses = picked[..., 0]
    else:
        # A class that is masked with -inf, and is not a target, adds 0 rather than NaN.
        is_masked = (targets == 0) & jnp.isinf(nll)
        losses = jnp.sum(targets.astype(nll.dtype) * jnp.where(is_masked, 0, nll), -1)
    if smoothing is not None:
        smoothing = smoothing.astype(nll.dtype)
        losses = (1 - smoothing) * losses + smoothing * nll.mean(-1)
    if isinstance(targets, OneHot):
        losses = jnp.where(is_invalid, jnp.nan, jnp.where(is_padding, 0, losses))
    return losses.astype(logits.dtype)
