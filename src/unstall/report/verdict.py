"""The short answer: how much of the time training waited, on what, and at which line."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from unstall.report.console import plain
from unstall.report.failure import failure_text
from unstall.report.findings import findings, hazards
from unstall.report.hang import hang_text
from unstall.report.shares import MODEL, lost_of_loop, shares_of, throughput, waiting
from unstall.results.report import Report
from unstall.wording import counted, duration, percent

BAR_WIDTH = 34


def verdict(report: Report, ascii_only: bool, in_full: bool) -> Iterator[RenderableType]:
    if report.failure:
        yield from (*failure_text(report.failure, report.ranks), "")
    if report.hang:
        yield from (*hang_text(report.hang), "")
    yield _headline(report)
    yield plain(throughput(report) + (f"; with --set {' '.join(report.overrides)}" if report.overrides else ""), "dim")
    if report.waiting_share is not None:
        yield ""
        yield from bars(report, ascii_only)
        yield from findings(report, in_full)
    yield from hazards(report)
    if report.notes:
        yield ""
        yield from (plain(f"Note: {note}", "dim") for note in report.notes)


def _headline(report: Report) -> RenderableType:
    counts = [counted(report.steps, "step")]
    if report.loaders:
        counts.append(counted(max(report.loaders, key=lambda loader: loader.batches).epoch_count, "epoch"))
    counts.append(counted(report.ranks, "rank"))
    if report.waiting_share is None:
        return plain(waiting(report), "bold") + f"   ({', '.join([duration(report.loop_s), *counts])})"
    return plain(f"{waiting(report)}: {lost_of_loop(report)}", "bold") + f"   ({', '.join(counts)})"


def bars(report: Report, ascii_only: bool, label_width: int | None = None) -> Iterator[Text]:
    full, empty = "#." if ascii_only else "█░"
    shares = shares_of(report)
    width = label_width or max((len(each.label) for each in shares), default=0) + 2
    for each in shares:
        filled = round(each.share * BAR_WIDTH)
        bar = plain(full * filled, "cyan" if each.category == MODEL else "yellow")
        yield (
            plain(f"  {each.label:{width}}")
            + bar
            + plain(empty * (BAR_WIDTH - filled), "dim")
            + f" {percent(each.share):>4}"
        )
