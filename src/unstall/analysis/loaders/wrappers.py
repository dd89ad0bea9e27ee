"""Looks through a loader that mostly passes on another's batches: the inner one is what can be mended."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import numpy as np

from unstall.analysis.loaders.loader import Charged, Loader
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, ratio, take
from unstall.timeline.table import Integers, Intervals

C = TypeVar("C", bound=Charged)
SMALLEST_INNER_SHARE = 0.5


def loaders_at_fault(rank: Rank) -> list[Loader]:
    """The loop's own loaders, with each such wrapper replaced by its inner ones and their part of its lost time."""
    nested = [each for each in rank.loaders if each.is_inner and (each.next_calls.thread == rank.timeline.thread).any()]
    innermost = [each for each in nested if not any(_holds(each, other) for other in nested if other is not each)]
    loaders = []
    for outer in (loader for loader in rank.loaders if not loader.is_inner):
        inner = [_charged(each, outer) for each in innermost if _holds(outer, each)]
        is_wrapper = inner and sum(each.lost_s for each in inner) >= SMALLEST_INNER_SHARE * outer.lost_s
        loaders += inner if is_wrapper else [outer]
    return loaders


def _holds(outer: Loader, inner: Loader) -> bool:
    return bool((_call_around(outer.next_calls, inner.next_calls) >= 0).any())


def _call_around(calls: Intervals, rows: Intervals) -> Integers:
    call = count_before(calls.start, rows.start, or_at=True) - 1
    return np.where(rows.end <= take(calls.end, call, -np.inf), call, -1)


def _charged(inner: Loader, outer: Loader) -> Loader:
    parts = (outer.next_calls, outer.epochs)
    calls = Charged.join(Charged.of(start=rows.start, end=rows.end, lost=rows.lost) for rows in parts)
    calls = calls.sorted_by(calls.start)
    lost_share = ratio(calls.lost, calls.seconds)

    def charge(rows: C) -> C:
        call = _call_around(calls, rows)
        return rows.replace(lost=rows.seconds * take(lost_share, call, 0), is_outermost=call >= 0)

    waits, epochs, teardowns = charge(inner.next_calls), charge(inner.epochs), charge(inner.teardowns)
    is_alone = _call_around(waits, teardowns) < 0
    teardowns = teardowns.replace(lost=teardowns.lost * is_alone, is_outermost=teardowns.is_outermost & is_alone)
    waits = waits.replace(at_boundary=waits.place < np.maximum(epochs.workers[waits.epoch], 1))
    return dataclasses.replace(inner, next_calls=waits, epochs=epochs, teardowns=teardowns)
