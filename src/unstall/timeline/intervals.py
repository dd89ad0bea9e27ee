"""Sets of instants. A set is a table of intervals that are in order and do not overlap."""

from __future__ import annotations

import numpy as np

from unstall.timeline.arrays import count_before, take
from unstall.timeline.table import Array, Flags, Floats, Intervals


def union(*parts: Intervals) -> Intervals:
    """The set that any intervals cover. Those that only touch stay apart."""
    rows = Intervals.join(Intervals(part.start, part.end) for part in parts)
    rows = rows[rows.end > rows.start]
    rows = rows.sorted_by(rows.start)
    reach = np.maximum.accumulate(rows.end)
    is_first = rows.start >= np.append(-np.inf, reach[:-1])
    return Intervals(rows.start[is_first], reach[np.roll(is_first, -1)])


def outside(covered: Intervals, start: float, end: float) -> Intervals:
    """What a set leaves of the time from `start` to `end`."""
    rest = Intervals(np.append(start, covered.end).clip(start, end), np.append(covered.start, end).clip(start, end))
    return rest[rest.end > rest.start]


def without(covered: Intervals, removed: Intervals) -> Intervals:
    if not len(covered) or not len(removed):
        return covered
    start, end = covered.start[0], covered.end[-1]
    return outside(union(outside(covered, start, end), removed), start, end)


def clipped(rows: Intervals, start: float, end: float) -> Intervals:
    return Intervals(rows.start.clip(start, end), rows.end.clip(start, end))


def contains(covered: Intervals, instants: Array) -> Flags:
    return np.asarray(instants < take(covered.end, count_before(covered.start, instants, or_at=True) - 1, -np.inf))


def overlap(rows: Intervals, covered: Intervals) -> Floats:
    """The seconds of each row that lie in the set."""
    if not len(covered):
        return np.zeros(len(rows))
    edges = np.column_stack([covered.start, covered.end]).ravel()
    so_far = np.append(0, np.cumsum(covered.seconds)).repeat(2)[1:-1]
    return np.asarray(np.interp(rows.end, edges, so_far) - np.interp(rows.start, edges, so_far))
