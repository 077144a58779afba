"""The options and the output that the commands share."""

import argparse
import dataclasses
import json
from typing import TextIO

from ..checker.options import Options
from ..checker.thresholds import Thresholds
from ..report import Report
from ..report.preview import Preview


class CannotRun(Exception):
    """The command could not do its job; the message is all that the user needs."""


def _threshold(text: str) -> tuple[str, int]:
    names = [field.name for field in dataclasses.fields(Thresholds)]
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if name not in names or not value.replace("_", "").isdecimal():
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=INTEGER with a NAME among {', '.join(names)}"
        )
    return name, int(value.replace("_", ""))


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--platform", default="cuda", help="cuda (the default), rocm, tpu or cpu")
    parser.add_argument(
        "--ignore",
        action="extend",
        type=lambda text: [name.strip() for name in text.split(",")],
        default=[],
        metavar="RULE[,RULE]",
        help="rules not to apply",
    )
    parser.add_argument(
        "--threshold",
        action="append",
        type=_threshold,
        default=[],
        metavar="NAME=N",
        help="change a threshold, such as scalar_elements=64",
    )
    parser.add_argument("--format", choices=["text", "json", "github"], default="text")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on warnings too")
    parser.add_argument("--verbose", action="store_true", help="show each note of a profile")


def options_from(arguments: argparse.Namespace) -> Options:
    try:
        thresholds = Thresholds(**dict(arguments.threshold))
        return Options.validated(arguments.platform, arguments.ignore, thresholds)
    except ValueError as error:
        raise CannotRun(str(error)) from None


def write_report(
    report: Report, arguments: argparse.Namespace, stream: TextIO, preview: Preview | None = None
) -> None:
    """Print the report in the chosen format."""
    from rich.console import Console

    from ..report.github import annotations
    from ..report.text import show_report

    if hasattr(stream, "reconfigure"):  # source lines may hold what the stream cannot encode
        stream.reconfigure(errors="backslashreplace")
    if arguments.format == "text":
        console = Console(file=stream)
        width = console.width if console.is_terminal else None
        with console.capture() as captured:  # on a closed pipe, rich itself would end the process
            console.print(show_report(report, width, arguments.verbose), soft_wrap=True)
        stream.write(captured.get())
        print(f"\n{preview}\n" if preview else "", end="", file=stream)
    elif arguments.format == "json":
        extra = {"preview": json.loads(preview.to_json())} if preview else {}
        print(json.dumps(json.loads(report.to_json()) | extra, indent=2), file=stream)
    else:
        print(annotations(report, preview, arguments.verbose), file=stream)


def exit_status(
    report: Report, arguments: argparse.Namespace, preview: Preview | None = None
) -> int:
    is_too_large = preview is not None and not preview.fits
    return int(not report.ok or is_too_large or (arguments.strict and bool(report.warnings)))
