"""What a preview found."""

import dataclasses
import json
from typing import Literal

from .finding import Finding, Phase
from .report import Report


class PreviewError(RuntimeError):
    """The GPU compiler is missing, or could not compile the program.

    ```python
    try:
        print(jaxsafe.preview(jnp.sin, jnp.ones(4)))
    except jaxsafe.PreviewError as error:
        print(error)  # says what to install, or what XLA refused
    ```
    """


@dataclasses.dataclass(frozen=True)
class PeakBytes:
    """What one line, or one argument, holds on a card at a program's peak.

    Attributes:
        file: The path of the user's file.
        line: The line in it, from 1. For an argument or padding, where the function is.
        bytes: How many bytes.
        kind: `"temporary"`, `"result"`, `"argument"`, or `"padding"` for what XLA has reserved and
            does not use at the peak.
        name: An argument's path, such as `params['embedding']`.
        saved: Whether the forward pass made it, and keeps it for the gradient.
    """

    file: str
    line: int
    bytes: int
    kind: Literal["temporary", "result", "argument", "padding"] = "temporary"
    name: str = ""
    saved: bool = False


@dataclasses.dataclass(frozen=True)
class Collective:
    """One exchange among the cards.

    Attributes:
        kind: XLA's name, such as `"all-gather"`, `"all-reduce"` or `"reduce-scatter"`.
        bytes: On one card and for one run, the larger of what it takes and what it gives.
        file: The path of the user's file.
        line: The line in it, from 1.
        count: How often one call runs it. A loop of unknown length counts as one step.
        frequency: `"once"`, `"per loop step"` or `"only in one branch"`.
        phase: `"forward"` or `"backward"`.
    """

    kind: str
    bytes: int
    file: str
    line: int
    count: int
    frequency: str
    phase: Phase


@dataclasses.dataclass(frozen=True)
class LineLaunches:
    """The kernels that one line launches in one call.

    Attributes:
        file: The path of the user's file.
        line: The line in it, from 1.
        launches: How many.
    """

    file: str
    line: int
    launches: int


@dataclasses.dataclass(frozen=True)
class PassPreview:
    """One program, as compiled for the card. Every figure is for one card.

    ```python
    one = jaxsafe.PassPreview(1024, 1024, 512, fits=True, kernels=2, launches=2, waits=())
    assert one.memory_bytes == 2560
    ```

    Attributes:
        argument_bytes: The memory of its arguments and captured arrays.
        output_bytes: That of its results.
        temporary_bytes: That of everything between.
        fits: Whether `memory_bytes` fit in the card's memory.
        kernels: The fusions, library calls and copies in the program.
        launches: How many of them one call runs. A loop of unknown length counts as one step.
        waits: The places where the host waits for the device, or the device for the host.
        donated_bytes: The memory of the results that reuse that of donated arguments.
        peak: What is in memory at the peak, largest first. It adds up to `memory_bytes`.
        timeline: The bytes in use over the course of the program, at up to 200 points.
        collectives: The exchanges among the cards, those that move the most first.
        launches_by_line: The `launches`, by the user's line, most first.
        stand_ins: The place of each call that could not be compiled, and why. The figures are
            those of an opaque call with the same operands and results.
    """

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    fits: bool
    kernels: int
    launches: int
    waits: tuple[Finding, ...]
    donated_bytes: int = 0
    peak: tuple[PeakBytes, ...] = ()
    timeline: tuple[int, ...] = ()
    collectives: tuple[Collective, ...] = ()
    launches_by_line: tuple[LineLaunches, ...] = ()
    stand_ins: tuple[str, ...] = ()

    @property
    def memory_bytes(self) -> int:
        """All the memory that it needs."""
        return self.argument_bytes + self.output_bytes + self.temporary_bytes - self.donated_bytes


@dataclasses.dataclass(frozen=True, repr=False)
class Preview:
    """What XLA's GPU compiler made of a function. `print` it for a summary.

    ```python
    one = jaxsafe.PassPreview(1024, 1024, 512, fits=True, kernels=2, launches=2, waits=())
    assert jaxsafe.Preview("loss", "a card", 2**30, forward=one).fits
    ```

    Attributes:
        subject: The function's name.
        gpu: The card's name.
        gpu_bytes: The card's memory.
        forward: The function.
        gradient: Its results and its gradient together; `None` if there is no gradient to take.
        cards: How many cards it was compiled for.
        report: The findings of both passes.
    """

    subject: str
    gpu: str
    gpu_bytes: int
    forward: PassPreview
    gradient: PassPreview | None = None
    cards: int = 1
    report: Report = Report()  # noqa: RUF009  (it is frozen; and an old pickle needs the default)

    @property
    def fits(self) -> bool:
        """Whether each pass fits in the card's memory."""
        return self.forward.fits and (self.gradient is None or self.gradient.fits)

    def to_json(self) -> str:
        """The preview as `jaxsafe check --gpu --format json` prints it under `"preview"`.

        ```python
        assert '"fits": true' in jaxsafe.Preview("loss", "a card", 2**30, one).to_json()
        ```

        Returns:
            An object with `version`, `fits` and the preview's attributes.
        """
        fields = dataclasses.asdict(self) | {"report": json.loads(self.report.to_json())}
        return json.dumps({"version": 1, "fits": self.fits, **fields}, indent=2)

    def __repr__(self) -> str:
        from .preview_text import show_preview

        return show_preview(self)

    def _repr_html_(self) -> str:
        from .html import preview_html

        return preview_html(self)
