"""The user's own spans and counts. Field names are keys of `report --json`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from unstall.timeline.process import Process, SpanTotal


@dataclass(frozen=True)
class SpanSummary:
    """Host time, summed over threads, processes and ranks, for the whole recording."""

    name: str
    in_workers: bool
    calls: int
    total_s: float
    own_s: float  # outside any span within it


def summarise_spans(processes: Sequence[Process]) -> list[SpanSummary]:
    totals: dict[tuple[str, bool], list[SpanTotal]] = defaultdict(list)
    for process in processes:
        for name, total in process.span_totals.items():
            totals[name, process.is_worker].append(total)
    spans = (
        SpanSummary(*key, sum(x.calls for x in each), sum(x.total_s for x in each), sum(x.own_s for x in each))
        for key, each in totals.items()
    )
    return sorted(spans, key=lambda span: -span.total_s)


def summarise_counts(processes: Sequence[Process]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for process in processes:
        for name, count in process.counts.items():
            totals[name] += count
    return {name: int(total) if total.is_integer() else total for name, total in sorted(totals.items())}
