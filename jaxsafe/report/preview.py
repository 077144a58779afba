import dataclasses
import html
import json

from .finding import Finding
from .units import size

_JAX_SHARE = 0.75  # what JAX takes of a card unless told otherwise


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
class PassPreview:
    """One program, as compiled for the card.

    ```python
    one = jaxsafe.PassPreview(1024, 1024, 512, fits=True, kernels=2, launches=2, waits=())
    assert one.memory_bytes == 2560
    ```

    Attributes:
        argument_bytes: The memory of its arguments and captured arrays.
        output_bytes: That of its results.
        temporary_bytes: That of everything between.
        fits: Whether the three together fit in the card's memory.
        kernels: The fusions, library calls and copies in the program.
        launches: How many of them one call runs. A loop of unknown length counts as one step.
        waits: The places where the host waits for the device.
    """

    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    fits: bool
    kernels: int
    launches: int
    waits: tuple[Finding, ...]

    @property
    def memory_bytes(self) -> int:
        """All the memory that it needs."""
        return self.argument_bytes + self.output_bytes + self.temporary_bytes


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
    """

    subject: str
    gpu: str
    gpu_bytes: int
    forward: PassPreview
    gradient: PassPreview | None = None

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
        return json.dumps({"version": 1, "fits": self.fits, **dataclasses.asdict(self)}, indent=2)

    def _lines(self, name: str, one: PassPreview) -> list[str]:
        from .text import short_path

        verdict = "fits" if one.fits else "DOES NOT FIT"
        if one.fits and one.memory_bytes > _JAX_SHARE * self.gpu_bytes:
            verdict += " only with a higher XLA_PYTHON_CLIENT_MEM_FRACTION"
        places = (f"{short_path(w.file)}:{w.line}: {w.message} ({w.frequency})" for w in one.waits)
        return [
            f"{name}:",
            f"  memory   {size(one.memory_bytes)}, of which temporaries are "
            f"{size(one.temporary_bytes)}: {verdict}",
            f"  kernels  {one.kernels:,}, in {one.launches:,} launches",
            *[f"  wait     {place}" for place in places],
            *["  waits    none"] * (not one.waits),
        ]

    def __repr__(self) -> str:
        from .text import printable

        lines = [f"{self.subject}, compiled for {self.gpu} ({size(self.gpu_bytes)})"]
        lines += self._lines("forward", self.forward)
        if self.gradient:
            lines += self._lines("gradient", self.gradient)
        else:
            lines.append("gradient: not taken")
        lines.append("These are the compiler's figures, with autotuning off. They are not timings.")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
