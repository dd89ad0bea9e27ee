"""The user's own spans and counts."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.diagnosis.report import Report
from unstall.render.console import heading, indented, table
from unstall.wording import duration, figure

ROWS_SHOWN = 30


def counter_details(report: Report) -> Iterator[RenderableType]:
    if report.spans:
        yield from heading("Your spans (host time, summed over processes)")
        rows = [
            (
                span.name + (" (in workers)" if span.in_workers else ""),
                f"{span.calls:,}",
                *map(duration, (span.total_s, span.own_s, span.total_s / span.calls)),
            )
            for span in report.spans[:ROWS_SHOWN]
        ]
        yield table(["span", "calls", "total", "own", "mean"], rows)
        yield from _rest(len(report.spans))
    if report.counts:
        yield from heading("Your counts")
        rows = [
            (name, f"{total:,}" if isinstance(total, int) else figure(total), figure(total / max(1, report.steps)))
            for name, total in list(report.counts.items())[:ROWS_SHOWN]
        ]
        yield table(["count", "total", "a step"], rows)
        yield from _rest(len(report.counts))


def _rest(rows: int) -> Iterator[RenderableType]:
    if rows > ROWS_SHOWN:
        yield indented(f"...and {rows - ROWS_SHOWN:,} more, in --json", style="dim")
