"""A trainer's calls into its loaders: each iter(), next() and teardown, with the time lost in it."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import count_before, is_among, place_in_group, sum_by, take
from unstall.analysis.joins import find
from unstall.analysis.ledger import Bucket
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import Activity, Outcome

_IN_LOADER = (Activity.NEXT, Activity.ITER, Activity.TEARDOWN)


def outermost_calls(epochs: Columns, pulls: Columns, teardowns: Columns, thread: int) -> Columns:
    """`row` is the call's place in the table that its `activity` names. A call inside another is left out."""
    tables = (
        (Activity.ITER, epochs, epochs.id),
        (Activity.NEXT, pulls, pulls.epoch),
        (Activity.TEARDOWN, teardowns, teardowns.epoch),
    )
    calls = Columns.join(
        Columns(
            activity=np.full(len(rows), activity, dtype=np.uint8),
            row=np.arange(len(rows)),
            epoch=epoch,
            start=rows.start,
            end=rows.end,
            at_boundary=_is_at_boundary(pulls, epochs) if activity == Activity.NEXT else np.ones(len(rows), dtype=bool),
        ).where(rows.thread == thread)
        for activity, rows, epoch in tables
    ).sorted_by("start")
    covered_until = np.append(-np.inf, np.maximum.accumulate(calls.end)[:-1])[: len(calls)]
    return calls.where((calls.start >= covered_until) & (find(epochs.id, calls.epoch) >= 0))


def _is_at_boundary(pulls: Columns, epochs: Columns) -> Array:
    """An epoch's last pull, and its first from each worker, while the pipeline fills."""
    workers = take(epochs.workers, find(epochs.id, pulls.epoch), 0)
    is_filling: Array = place_in_group(pulls.epoch) < np.maximum(workers, 1)
    return np.where(pulls.outcome == Outcome.END, True, is_filling)


def charge_calls(calls: Columns, timeline: Columns) -> Columns:
    """Adds the time `lost` in each call, and the time that it was `paused` by the collector or the GIL.

    It also moves the timeline's pulls at a boundary into that bucket.
    """
    segments = np.flatnonzero(is_among(timeline.activity, _IN_LOADER))
    inside = timeline[segments]
    call = count_before(calls.start, inside.end) - 1
    call[inside.start >= take(calls.end, call, -np.inf)] = -1  # a call that never returned has no row
    is_gc = inside.bucket == Bucket.gc
    timeline.bucket[segments[take(calls.at_boundary, call, False) & (inside.bucket == Bucket.input)]] = (
        Bucket.epoch_boundary
    )
    return calls.replace(
        lost=sum_by(call, np.where(is_gc, 0, inside.lost - inside.gil), len(calls)),
        paused=sum_by(call, np.where(is_gc, inside.end - inside.start, inside.gil), len(calls)),
    )
