"""Puts every instant of the loop in one bucket, and finds how much of it the device had nothing to do."""

from __future__ import annotations

import enum

import numpy as np

from unstall.analysis.arrays import chunks, count_before, is_among, is_on, sum_by, take
from unstall.store.columns import Array, Columns, constant
from unstall.timeline.codes import Activity


class Bucket(enum.IntEnum):
    input = 0
    epoch_boundary = 1
    transfer = 2
    forward = 3
    backward = 4
    optimizer = 5
    sync = 6
    peers = 7
    checkpoint = 8
    compile = 9
    gc = 10
    other = 11


USEFUL = (Bucket.forward, Bucket.backward, Bucket.optimizer)
LOADING = (Bucket.input, Bucket.epoch_boundary)
_BUCKETS = {
    Activity.NEXT: Bucket.input,
    Activity.ITER: Bucket.epoch_boundary,
    Activity.TEARDOWN: Bucket.epoch_boundary,
    Activity.FORWARD: Bucket.forward,
    Activity.LOSS: Bucket.forward,
    Activity.COMPILED: Bucket.forward,
    Activity.BACKWARD: Bucket.backward,
    Activity.UPDATE: Bucket.optimizer,
    Activity.GRADIENTS: Bucket.optimizer,
    Activity.CHECKPOINT: Bucket.checkpoint,
    Activity.COMPILE: Bucket.compile,
    Activity.TRANSFER: Bucket.transfer,
    Activity.SYNC: Bucket.sync,
    Activity.COLLECTIVE: Bucket.peers,
}
_FORWARDS = (Activity.FORWARD, Activity.COMPILED)
_USEFUL_ACTIVITIES = tuple(activity for activity, bucket in _BUCKETS.items() if bucket in USEFUL)
SAME_INSTANT_S = 1e-7


def bucket_of(activity: int) -> Bucket:
    return _BUCKETS.get(activity, Bucket.other)


_BUCKET_OF = np.array([bucket_of(code) for code in range(256)], dtype=np.uint8)


def build_timeline(marks: Columns, step_times: Array, collections: Columns, loop: tuple[float, float]) -> Columns:
    """The loop as touching segments: start, end, activity and bucket."""
    bucket = np.empty_like(marks.activity)
    for rows in chunks(len(marks)):
        bucket[rows] = _BUCKET_OF.take(marks.activity[rows])
    bucket[_is_unmarked_forward(marks, step_times)] = Bucket.forward
    pauses = np.column_stack([collections.start, collections.end]).ravel()
    cuts = np.sort(np.append(pauses[(pauses > loop[0]) & (pauses < loop[1])], loop[0]))
    first, last = np.searchsorted(marks.time, loop[0], side="right"), np.searchsorted(marks.time, loop[1])
    inside = marks.time[first:last]
    places = np.searchsorted(inside, cuts, side="right")
    edges = np.insert(inside, np.append(places, len(inside)), np.append(cuts, loop[1]))
    activity, bucket = (
        np.insert(codes[first:last], places, take(codes, first + places - 1, before_any))
        for codes, before_any in ((marks.activity, Activity.OTHER), (bucket, Bucket.other))
    )
    bounds = np.maximum.accumulate(np.concatenate([[0], np.searchsorted(edges[:-1], pauses), [len(bucket)]]))
    bucket[np.repeat(np.arange(len(pauses) + 1) % 2 == 1, np.diff(bounds))] = Bucket.gc
    return Columns(start=edges[:-1], end=edges[1:], activity=activity, bucket=bucket)


def _is_unmarked_forward(marks: Columns, step_times: Array) -> Array:
    """Plain tensor code that belongs to the forward pass: a loss, the glue between modules, or a whole model."""
    activity = marks.activity
    forward, backward, update = (
        is_among(activity, _FORWARDS),
        activity == Activity.BACKWARD,
        activity == Activity.UPDATE,
    )
    loading = is_among(activity, (Activity.NEXT, Activity.ITER))
    leads_to_backward = is_on(backward, forward | update | loading, backwards=True)
    ends_step = np.zeros(len(marks) + 1, dtype=bool)
    ends_step[count_before(marks.time, step_times)] = True
    pass_goes_on = is_on(forward | backward | (activity == Activity.LOSS), update | ends_step[1:], backwards=True)
    within_pass = is_on(forward, backward | update) & pass_goes_on
    return (activity == Activity.OTHER) & (leads_to_backward | within_pass)  # type: ignore[no-any-return]


def add_lost_time(timeline: Columns, progress: Columns | None, gil_waits: Columns, gaps: Array) -> Columns:
    """Adds `lost`, the part of it that is `gil`, and `backlog`: the device's queued work at the segment's start.

    With no `progress` the device is the CPU. `gaps` are (start, end) rows in which records were dropped.
    """
    lost = timeline.end - timeline.start
    is_useful = is_among(timeline.bucket, USEFUL)
    gil = backlog = constant(0, len(timeline), np.float64)
    if progress is not None:
        backlog = _backlog(timeline, progress)
        lost -= backlog
        lost.clip(min=0, out=lost)
    lost *= ~is_useful
    if progress is not None:
        # A collective holds up the device's queue, and often not the host: it loses what it adds to that queue.
        rows = segments_in(timeline, Bucket.peers)
        backlog_after = backlog[(rows + 1).clip(max=len(timeline) - 1)]
        lost[rows] = (timeline.end[rows] + backlog_after - (timeline.start[rows] + backlog[rows])).clip(min=0)
    is_excused = timeline.activity == Activity.PROFILER
    if len(gil_waits):
        # Slowed work is lost only if the device ran dry for it.
        gil = _gil_time(timeline, gil_waits)
        gil = np.where(is_useful, (gil - backlog).clip(min=0), np.minimum(gil, lost))
        lost = np.maximum(lost, gil)
    for start, end in gaps:
        in_gap = (timeline.start < end) & (timeline.end >= end) & (timeline.end > start)
        is_excused |= in_gap
        timeline.bucket[in_gap] = Bucket.other
    lost[is_excused] = 0
    if len(gil_waits):
        gil[is_excused] = 0
    return timeline.replace(lost=lost, gil=gil, backlog=backlog)


def _backlog(timeline: Columns, progress: Columns) -> Array:
    backlog = np.empty(len(timeline))
    for rows in chunks(len(timeline)):
        latest = count_before(progress.queued, timeline.start[rows] + SAME_INSTANT_S) - 1
        backlog[rows] = (take(progress.done, latest, -np.inf) - timeline.start[rows]).clip(min=0)
    # Work that the device had not finished when the recording ended covered whatever came after it.
    is_work = is_among(timeline.activity, _USEFUL_ACTIVITIES)
    unfinished = is_work & (timeline.start >= progress.queued.max(initial=-np.inf) - SAME_INSTANT_S)
    if unfinished.any():
        after = np.argmax(unfinished) + 1
        backlog[after:] = timeline.end[-1] - timeline.start[after:]
    return backlog


def _gil_time(timeline: Columns, waits: Columns) -> Array:
    """Each sample stands for the time since the one before."""
    weight = np.minimum(waits.weight, np.diff(waits.time, prepend=-np.inf))
    total = np.cumsum(weight)
    times = np.column_stack([waits.time - weight, waits.time]).ravel()
    so_far = np.column_stack([total - weight, total]).ravel()
    gil = np.diff(np.interp(np.append(timeline.start, timeline.end[-1]), times, so_far))
    return np.where(timeline.bucket == Bucket.gc, 0, gil)


def by_bucket(timeline: Columns, seconds: Array) -> dict[str, float]:
    totals = sum_by(timeline.bucket, seconds, len(Bucket))
    return {bucket.name: float(totals[bucket]) for bucket in Bucket}


def segments_in(timeline: Columns, *buckets: int) -> Array:
    return np.flatnonzero(is_among(timeline.bucket, buckets))


def time_by_bucket(timeline: Columns) -> Array:
    parts = (timeline[rows] for rows in chunks(len(timeline)))
    return sum((sum_by(part.bucket, part.end - part.start, len(Bucket)) for part in parts), np.zeros(len(Bucket)))


def profiling_s(timeline: Columns) -> float:
    """The time that went to our own work for `--trace` and `--layers`."""
    ours = timeline[timeline.activity == Activity.PROFILER]
    return float((ours.end - ours.start).sum())
