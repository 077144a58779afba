"""`preview`."""

import os
from collections.abc import Callable
from typing import Any

from .._internals.absent_device import Answers
from .._internals.jaxprs import Jaxpr
from .._internals.lowering import stablehlo_for_cuda
from .._program.locate import fallback_place
from .._program.passes import Wrt, name_of
from ..checker.collector import Collector
from ..checker.options import Options
from ..checker.passes import Stopped, limited_passes
from ..checker.thresholds import Thresholds
from ..report import UnsafeError
from ..report.preview import PassPreview, Preview
from .cards import card_for
from .compiler import compile_for, require_compiler
from .waits import waits


def _traced(
    fn: Callable[..., Any], args: tuple[Any, ...], wrt: Wrt, options: Options
) -> list[Jaxpr]:
    collector = Collector(options, fallback_place(fn))
    passes = limited_passes(fn, args, {}, wrt, collector, Answers("cuda"))
    try:
        forward = passes.forward.jaxpr
        if not passes.is_differentiable:
            return [forward]
        try:
            # As cotangents, the results take no memory of their own, and XLA cannot fold them away.
            return [forward, passes.gradient(seed=lambda results: results).jaxpr]
        except Exception as error:
            error.add_note("Pass wrt=None to preview the forward pass alone.")
            raise
    except Stopped as stopped:
        collector.add(stopped.fault)
        raise UnsafeError(collector.report(name_of(fn))) from None


def preview(
    fn: Callable[..., Any],
    /,
    *args: Any,
    gpu: str | os.PathLike[str] = "h100",
    wrt: Wrt = 0,
    thresholds: Thresholds | None = None,
) -> Preview:
    """Compile `fn(*args)` and its gradient with XLA's GPU compiler, which needs no GPU.

    The figures are the compiler's, with autotuning off; they are not timings. Nothing is run.

    ```python
    import contextlib

    with contextlib.suppress(jaxsafe.PreviewError):  # it needs the cuda13 extra
        assert jaxsafe.preview(jnp.sin, jax.ShapeDtypeStruct((1024,), "float32")).fits
    ```

    Args:
        fn: As for `check`.
        *args: As for `check`; `jax.ShapeDtypeStruct`s will do. They must be for one device.
        gpu: `"h100"`, `"a100"`, `"a100-40gb"`, or XLA's description of a card, as text or a path.
        wrt: As for `check`.
        thresholds: As for `check`. They limit how much is traced.

    Returns:
        For each pass, its memory, its kernels and the places where the host waits.

    Raises:
        PreviewError: If the `cuda13` extra is missing, or XLA cannot compile the program.
        UnsafeError: If the function cannot be traced, as when it reads a traced value.
        ValueError: If the card is unknown, or the program is sharded.
    """
    if not callable(fn):
        raise TypeError(f"preview takes a function and its arguments, but got {fn!r:.80} first.")
    return preview_with(fn, args, gpu, wrt, Options.validated("cuda", (), thresholds))


def preview_with(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    gpu: str | os.PathLike[str],
    wrt: Wrt,
    options: Options,
) -> Preview:
    card = card_for(gpu)
    require_compiler()
    modules, devices = zip(*map(stablehlo_for_cuda, _traced(fn, args, wrt, options)))
    if max(devices) > 1:
        raise ValueError(
            f"preview compiles for one card, but this program is sharded over {max(devices)}. "
            "Pass unsharded arguments, with the shapes that one device would hold."
        )
    passes: list[PassPreview] = []
    for compiled in compile_for(card, modules):
        found = waits(compiled, fallback_place(fn), passes[0].waits if passes else None)
        passes.append(
            PassPreview(
                argument_bytes=compiled.sizes["argument"],
                output_bytes=compiled.sizes["output"],
                temporary_bytes=compiled.sizes["temp"],
                fits=sum(compiled.sizes.values()) <= card.memory_bytes,
                kernels=sum(instruction.is_kernel for instruction, _ in compiled.module.walk()),
                launches=compiled.module.launches(),
                waits=tuple(found),
            )
        )
    return Preview(name_of(fn), card.name, card.memory_bytes, *passes)
