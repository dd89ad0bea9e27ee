"""The user's own spans and counts."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.report import cells
from unstall.report.document import Row, Section, Table
from unstall.results.report import Report

ROWS_SHOWN = 30


def counter_sections(report: Report) -> Iterator[Section]:
    spans: list[Row] = [
        (
            span.name + (" (in workers)" if span.in_workers else ""),
            cells.amount(span.calls),
            *map(cells.duration, (span.total_s, span.own_s, span.total_s / span.calls)),
        )
        for span in report.spans
    ]
    counts: list[Row] = [
        (name, cells.amount(total), cells.figure(total / max(1, report.steps))) for name, total in report.counts.items()
    ]
    if spans:
        table = Table(["span", "calls", "total", "own", "mean"], spans)
        yield Section("Your spans (host time, summed over processes)", table.cut_to(ROWS_SHOWN))
    if counts:
        yield Section("Your counts", Table(["count", "total", "a step"], counts).cut_to(ROWS_SHOWN))
