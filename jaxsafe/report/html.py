"""A report or a preview in a notebook."""

import html
import io
from typing import TYPE_CHECKING

from rich.console import Console
from rich.terminal_theme import TerminalTheme

from .text import show_report
from .units import size

if TYPE_CHECKING:
    from .preview import PassPreview, Preview
    from .report import Report

# Mid tones, which can be read on a light page and on a dark one.
_RED, _GREEN, _AMBER = (215, 58, 73), (34, 150, 70), (191, 135, 0)
_BLUE, _TEAL, _GREY = (66, 133, 220), (20, 150, 165), (128, 128, 128)
_THEME = TerminalTheme(_GREY, _GREY, [_GREY, _RED, _GREEN, _AMBER, _BLUE, _GREY, _TEAL, _GREY])
_PAGE = (
    '<pre style="white-space:pre-wrap;line-height:1.4;padding:0.5em 1em;'
    'border-left:3px solid rgb{colour}">{{code}}</pre>'
)


def report_html(report: "Report") -> str:
    console = Console(record=True, file=io.StringIO(), force_jupyter=False)
    console.print(show_report(report, width=100), soft_wrap=True, end="")
    colour = _RED if report.errors else _AMBER if report.warnings else _GREEN
    page = _PAGE.format(colour=colour)
    return console.export_html(theme=_THEME, inline_styles=True, code_format=page)


def _memory_chart(name: str, one: "PassPreview", available: int) -> str:
    """Memory over the course of a program, with the card's limit if that is near."""
    width, height, peak = 360, 90, max(one.timeline)
    top = max(peak, available if available < 2 * peak else 0, 1)
    level = lambda nbytes: f"{height * (1 - nbytes / top):.1f}"
    step = width / len(one.timeline)
    outline = " ".join(f"V{level(nbytes)} h{step:.3f}" for nbytes in one.timeline)
    limit = f'<path d="M0 {level(available)} H{width}" stroke="rgb{_RED}" stroke-dasharray="4"/>'
    caption = f"{name}: {size(peak)} in use at the peak"
    caption += "; dashed, the card" * (available <= top)
    return (
        f'<figure style="display:inline-block;margin:0.5em 1em"><svg role="img" width="{width}" '
        f'height="{height + 2}" viewBox="0 -1 {width} {height + 2}"><title>{caption}</title>'
        f'<path d="M0 {height} {outline} V{height} Z" fill="rgb{_BLUE}"/>'
        f"{limit * (available <= top)}</svg><figcaption>{caption}</figcaption></figure>"
    )


def preview_html(preview: "Preview") -> str:
    passes = {"forward": preview.forward, "gradient": preview.gradient}
    charts = (_memory_chart(n, p, preview.gpu_bytes) for n, p in passes.items() if p and p.timeline)
    return f"<pre>{html.escape(repr(preview))}</pre>{''.join(charts)}"
