"""A report as text."""

from __future__ import annotations

import io
from typing import IO

from unstall.diagnosis.report import Report
from unstall.render.console import make_console, show
from unstall.render.details import details
from unstall.render.verdict import verdict


def print_report(report: Report, file: IO[str], *, in_full: bool) -> None:
    show(file, verdict(report, make_console(file).options.ascii_only, in_full))
    if in_full:
        show(file, details(report))


def report_text(report: Report, *, in_full: bool) -> str:
    text = io.StringIO()
    print_report(report, text, in_full=in_full)
    return text.getvalue()
