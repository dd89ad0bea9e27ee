"""Options of the commands that write a page. They are checked as they are parsed, before any long work."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from unstall.cli.options import check_positive
from unstall.errors import UnstallError
from unstall.report.files import check_writable, write_text
from unstall.report.renderers.terminal import tell

if TYPE_CHECKING:
    from unstall.report.document import Document

PAGE_NAME = "report.html"  # in a run's folder


def _writable(path: Path | None) -> Path | None:
    if path is not None:
        check_writable(path)
    return path


def _a_price(dollars: float | None) -> float | None:
    check_positive(dollars, "--gpu-hour-cost")
    return dollars


def gpu_hour_cost_option(group: str | None = None) -> Any:
    about = "Say what the waiting costs at this price."
    return typer.Option(metavar="DOLLARS", callback=_a_price, help=about, rich_help_panel=group)


HtmlFile = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", callback=_writable, help="Also write a page that opens offline."),
]
GpuHourCost = Annotated[float | None, gpu_hour_cost_option()]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print a summary for an issue or a pull request.")]


def check_one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise UnstallError("--json and --markdown both take standard output: choose one.")


def save_page(path: Path, document: Document) -> None:
    from unstall.report.renderers.page import to_page

    write_text(path, to_page(document))
    tell(f"wrote {path}")
