"""Write a report in the format that a user has asked for."""

import json
from typing import TextIO

from .preview import Preview
from .report import Report

FORMATS = ("text", "concise", "json", "github", "sarif")


def write_report(
    report: Report, form: str, stream: TextIO, preview: Preview | None = None, verbose: bool = False
) -> None:
    # Imported here, so that the commands and the plugin start without rich.
    from rich.console import Console

    from .github import annotations
    from .preview_text import show_figures
    from .sarif import sarif
    from .text import concise, show_report

    if hasattr(stream, "reconfigure"):  # source lines may hold what the stream cannot encode
        stream.reconfigure(errors="backslashreplace")
    after = f"\n{show_figures(preview)}\n" if preview else ""
    if form == "text":
        console = Console(file=stream)
        width = console.width if console.is_terminal else None
        with console.capture() as captured:  # on a closed pipe, rich itself would end the process
            console.print(show_report(report, width, verbose), soft_wrap=True)
        stream.write(captured.get() + after)
    elif form == "concise":
        stream.write(f"{concise(report, verbose)}\n{after}")
    elif form == "json":
        extra = {"preview": json.loads(preview.to_json())} if preview else {}
        print(json.dumps(json.loads(report.to_json()) | extra, indent=2), file=stream)
    elif form == "sarif":
        print(sarif(report, tuple(after.strip().splitlines())), file=stream)
    else:
        # GitHub reads a command only at the start of a line, and a program may have left one open.
        print(f"\n{annotations(report, preview, verbose)}", file=stream)
