"""The user's own spans and counts. Field names are keys of `report --json`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.store.reader import ProcessLog, Recording
from unstall.store.tables import COUNTS, SPAN_TOTALS, Table


@dataclass(frozen=True)
class SpanSummary:
    """Host time, summed over threads, processes and ranks, for the whole recording."""

    name: str
    in_workers: bool
    calls: int
    total_s: float
    own_s: float  # outside any span within it


def summarise_spans(recording: Recording) -> list[SpanSummary]:
    totals: dict[tuple[str, bool], list[list[float]]] = defaultdict(list)
    for log in recording.logs:
        for name, row in _last_rows(log, SPAN_TOTALS):
            totals[name, log.is_worker].append([row["calls"], row["total"], row["own"]])
    sums = ((key, np.sum(rows, axis=0).tolist()) for key, rows in totals.items())
    spans = (SpanSummary(*key, int(calls), total, own) for key, (calls, total, own) in sums)
    return sorted(spans, key=lambda span: -span.total_s)


def summarise_counts(recording: Recording) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for log in recording.logs:
        for name, row in _last_rows(log, COUNTS):
            totals[name] += row["total"]
    return {name: int(total) if total.is_integer() else total for name, total in sorted(totals.items())}


def _last_rows(log: ProcessLog, table: Table) -> Iterator[tuple[str, dict[str, float]]]:
    if log.threads(table.kind):
        rows, names = log.rows(table)[::-1], log.names()
        for number, last in zip(*np.unique(rows.name, return_index=True), strict=True):
            yield names.get(number, ""), {column: float(values[last]) for column, values in rows.by_name().items()}
