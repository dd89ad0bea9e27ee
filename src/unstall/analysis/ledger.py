"""Puts every instant of the loop in one bucket, and finds how much of it the device had nothing to do."""

from __future__ import annotations

import enum

import numpy as np

from unstall.analysis.arrays import is_among, last_where, next_where, places_among, sum_by, take
from unstall.store.columns import Array, Columns
from unstall.store.tables import Activity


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
    Activity.PULL: Bucket.input,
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
    Activity.PEERS: Bucket.peers,
}
_FORWARDS = (Activity.FORWARD, Activity.COMPILED)
SAME_INSTANT_S = 1e-7


def bucket_of(activity: int) -> Bucket:
    return _BUCKETS.get(activity, Bucket.other)


_BUCKET_OF = np.array([bucket_of(code) for code in range(256)], dtype=np.uint8)


def build_timeline(marks: Columns, step_times: Array, collections: Columns, loop: tuple[float, float]) -> Columns:
    """The loop as touching segments: start, end, activity and bucket."""
    bucket = _BUCKET_OF[marks.activity]
    bucket[_is_unmarked_forward(marks, step_times)] = Bucket.forward
    pauses = np.column_stack([collections.start, collections.end]).ravel()
    cuts = np.sort(np.append(pauses[(pauses > loop[0]) & (pauses < loop[1])], loop[0]))
    first, last = np.searchsorted(marks.time, loop[0], side="right"), np.searchsorted(marks.time, loop[1])
    inside = marks.time[first:last]
    places = np.searchsorted(inside, cuts, side="right")
    start = np.insert(inside, places, cuts)
    mark = np.insert(np.arange(first, last, dtype=np.int32), places, first + places - 1)
    bucket = take(bucket, mark, Bucket.other)
    bucket[places_among(pauses, start) & 1 == 1] = Bucket.gc
    activity = take(marks.activity, mark, Activity.OTHER)
    edges = np.append(start, loop[1])
    return Columns(start=edges[:-1], end=edges[1:], activity=activity, bucket=bucket)


def _is_unmarked_forward(marks: Columns, step_times: Array) -> Array:
    """Plain tensor code that belongs to the forward pass: a loss, the glue between modules, or a whole model."""
    activity = marks.activity

    def nearest(where: Array) -> Array:
        return take(activity, where, Activity.OTHER)

    passes = is_among(activity, (*_FORWARDS, Activity.BACKWARD, Activity.UPDATE))
    leads_to_backward = nearest(next_where(passes | is_among(activity, (Activity.PULL, Activity.ITER))))
    follows_forward = is_among(nearest(last_where(passes)), _FORWARDS)
    step = places_among(step_times, marks.time)
    next_work = next_where(passes | (activity == Activity.LOSS))
    within_pass = follows_forward & (take(step, next_work, -1) == step) & (nearest(next_work) != Activity.UPDATE)
    return (activity == Activity.OTHER) & ((leads_to_backward == Activity.BACKWARD) | within_pass)  # type: ignore[no-any-return]


def add_lost_time(timeline: Columns, progress: Columns | None, gil_waits: Columns, gaps: Array) -> Columns:
    """Adds `lost`, the part of it that is `gil`, and `backlog`: the device's queued work at the segment's start.

    With no `progress` the device is the CPU. `gaps` are (start, end) rows in which records were dropped.
    """
    duration = timeline.end - timeline.start
    is_useful = is_among(timeline.bucket, USEFUL)
    backlog = np.zeros(len(timeline), dtype=np.float32) if progress is None else _backlog(timeline, progress)
    lost = duration if progress is None else (duration - backlog).clip(min=0)
    lost[is_useful] = 0
    if progress is not None:
        # A collective holds up the device's queue, and often not the host: it loses what it adds to that queue.
        added = np.diff(timeline.start + backlog, append=timeline.end[-1] + backlog[-1]).clip(min=0)
        lost = np.where(timeline.bucket == Bucket.peers, added, lost)
    gil = _gil_time(timeline, gil_waits)
    if gil.any():
        # Slowed work is lost only if the device ran dry for it.
        gil = np.where(is_useful, (gil - backlog).clip(min=0), np.minimum(gil, lost))
        lost = np.maximum(lost, gil)
    is_ours = timeline.activity == Activity.PROFILER
    lost[is_ours], gil[is_ours] = 0, 0
    for start, end in gaps:
        unknown = (timeline.start < end) & (timeline.end >= end) & (timeline.end > start)
        lost[unknown], gil[unknown], timeline.bucket[unknown] = 0, 0, Bucket.other
    return timeline.replace(lost=lost, gil=gil, backlog=backlog)


def _backlog(timeline: Columns, progress: Columns) -> Array:
    latest = np.searchsorted(progress.queued, timeline.start + SAME_INSTANT_S) - 1
    backlog = (take(progress.done, latest, -np.inf) - timeline.start).clip(min=0)
    # Work that the device had not finished when the recording ended covered whatever came after it.
    is_work = is_among(_BUCKET_OF[timeline.activity], USEFUL)
    unfinished = is_work & (timeline.start >= progress.queued.max(initial=-np.inf) - SAME_INSTANT_S)
    if unfinished.any():
        after = np.argmax(unfinished) + 1
        backlog[after:] = timeline.end[-1] - timeline.start[after:]
    return backlog


def _gil_time(timeline: Columns, waits: Columns) -> Array:
    """Each sample stands for the time since the one before."""
    if not len(waits):
        return np.zeros(len(timeline), dtype=np.float32)
    weight = np.minimum(waits.weight, np.diff(waits.time, prepend=-np.inf))
    total = np.cumsum(weight)
    times = np.column_stack([waits.time - weight, waits.time]).ravel()
    so_far = np.column_stack([total - weight, total]).ravel()
    gil = np.interp(timeline.end, times, so_far) - np.interp(timeline.start, times, so_far)
    return np.where(timeline.bucket == Bucket.gc, 0, gil)


def by_bucket(timeline: Columns, seconds: Array) -> dict[str, float]:
    totals = sum_by(timeline.bucket, seconds, len(Bucket))
    return {bucket.name: float(totals[bucket]) for bucket in Bucket}
