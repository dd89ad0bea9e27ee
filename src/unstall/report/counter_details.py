"""The user's own spans and counts."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.report.console import heading, rest_in_json, table
from unstall.results.report import Report
from unstall.wording import amount, duration, figure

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
        yield from rest_in_json(len(report.spans), ROWS_SHOWN)
    if report.counts:
        yield from heading("Your counts")
        rows = [
            (name, amount(total), figure(total / max(1, report.steps)))
            for name, total in list(report.counts.items())[:ROWS_SHOWN]
        ]
        yield table(["count", "total", "a step"], rows)
        yield from rest_in_json(len(report.counts), ROWS_SHOWN)
