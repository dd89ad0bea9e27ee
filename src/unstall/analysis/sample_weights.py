"""Weighs stack samples by the lost time around them. Both take the samples a chunk at a time."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from unstall.analysis.arrays import count_before, order_by, sums_by_key, take
from unstall.store.columns import Array, Columns, is_constant, is_sorted
from unstall.timeline.codes import ThreadState


class Weights:
    """Totals by process, stack and whether it was blocked."""

    def __init__(self) -> None:
        self.totals: dict[tuple[int, int, int], float] = defaultdict(float)

    def add(self, samples: Columns, weight: Array) -> None:
        kept = np.flatnonzero(weight > 0)
        if not len(kept):
            return
        process, stack = samples.process[kept].astype(np.int64), samples.stack[kept]
        first, stacks = int(process.min()), int(stack.max()) + 1
        keys, sums = sums_by_key(
            ((process - first) * stacks + stack) * 2 + (samples.state[kept] == ThreadState.BLOCKED), weight[kept]
        )
        for key, each in zip(keys.tolist(), sums.tolist(), strict=True):
            self.totals[first + key // 2 // stacks, key // 2 % stacks, key % 2] += each


class Rates:
    """The seconds that the intervals charge for each second, at any instant of any process."""

    def __init__(self, intervals: Columns) -> None:
        # Lay the processes end to end on one axis, so that one search serves them all.
        self._first, self._last = float(intervals.start.min()) - 1, float(intervals.end.max()) + 1
        if not is_constant(intervals.process):
            intervals = intervals[order_by(intervals.process)]
        rate = intervals.seconds / (intervals.end - intervals.start)
        start, end = (self._on_axis(times, intervals.process) for times in (intervals.start, intervals.end))
        self._start, self._end, self._rate = start, end, rate
        self._are_apart = bool((start[1:] >= end[:-1]).all())
        if not self._are_apart:
            self._edges = [_running_total(edges, rate) for edges in (start, end)]

    def reach(self, samples: Columns) -> bool:
        """False if it is quickly seen that no interval holds any of these, which are in order of process."""
        times = np.array([samples.time.min(), samples.time.max()]).clip(self._first, self._last)
        low, high = self._on_axis(times, samples.process[[0, -1]])
        return not self._are_apart or bool(np.searchsorted(self._end, low) < np.searchsorted(self._start, high))

    def at(self, samples: Columns) -> Array:
        at = self._on_axis(samples.time.clip(self._first, self._last), samples.process)
        if self._are_apart:
            interval = count_before(self._start, at) - 1
            return np.where(at <= take(self._end, interval, -np.inf), self._rate[interval], 0)
        (opened, opened_rate), (closed, closed_rate) = (
            (count := count_before(edges, at), so_far[count]) for edges, so_far in self._edges
        )
        return np.where(opened > closed, opened_rate - closed_rate, 0)

    def _on_axis(self, times: Array, process: Array) -> Array:
        return times if not process.any() else times + process * (self._last - self._first)


def _running_total(edges: Array, rate: Array) -> tuple[Array, Array]:
    order = slice(None) if is_sorted(edges) else np.argsort(edges, kind="stable")
    return edges[order], np.append(0, np.cumsum(rate[order]))
