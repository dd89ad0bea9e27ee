"""A report as text."""

from __future__ import annotations

import io
import shlex
from pathlib import Path
from typing import IO

from rich.console import RenderableType

from unstall.report.console import make_console, plain, show, unbroken
from unstall.report.cost import Cost
from unstall.report.details import details
from unstall.report.device_details import trace_details
from unstall.report.layer_details import top_layers
from unstall.report.verdict import verdict
from unstall.results.report import Report


def print_report(report: Report, file: IO[str], *, in_full: bool, gpu_hour_cost: float | None = None) -> None:
    show(file, verdict(report, make_console(file).options.ascii_only, in_full))
    if in_full:
        show(file, details(report))
    show(file, _cost(report, gpu_hour_cost))


def print_verdict(report: Report, file: IO[str], gpu_hour_cost: float | None = None) -> None:
    """What follows a job's own output: the short report, and the gist of `--layers` and `--trace`."""
    show(file, [""])
    print_report(report, file, in_full=False)
    if report.layer_profile:
        show(file, top_layers(report.layer_profile))
    if report.trace:
        show(file, trace_details(report.trace, report.run))
    show(file, _cost(report, gpu_hour_cost))


def print_pointer(report: Report, file: IO[str], page: Path | None) -> None:
    places = [str(page)] if page else []
    places.append(f"unstall report {shlex.quote(report.run)}")
    show(file, ["", unbroken(f"Full report: {', or '.join(places)}", "dim")])


def report_text(report: Report, *, in_full: bool) -> str:
    text = io.StringIO()
    print_report(report, text, in_full=in_full)
    return text.getvalue()


def _cost(report: Report, gpu_hour_cost: float | None) -> list[RenderableType]:
    return [] if gpu_hour_cost is None else ["", plain(str(Cost(report, gpu_hour_cost)))]
