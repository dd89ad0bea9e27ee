"""How much running totals rose, such as a process's CPU time. A total that is negative or NaN is unknown."""

from __future__ import annotations

import numpy as np

from unstall.timeline.arrays import stretches
from unstall.timeline.table import Array


def growth(times: Array, totals: Array, start: float, end: float) -> float | None:
    """Between two instants."""
    known = totals >= 0
    if known.sum() < 2:
        return None
    before, after = np.interp([start, end], times[known], totals[known])
    return float(after - before)


def growth_by(group: Array, times: Array, totals: Array, groups: int, start: float, end: float) -> Array:
    """`growth` for each group, or NaN. A job can have thousands of processes, nearly all within the two instants."""
    rows = np.flatnonzero(totals >= 0)
    rows = rows[np.lexsort((times[rows], group[rows]))]
    group, times, totals = group[rows], times[rows], totals[rows]
    first, last = (ends[np.not_equal(*stretches(group))] for ends in stretches(group))
    rises = np.full(groups, np.nan)
    rises[group[first]] = np.where((times[first] >= start) & (times[last] <= end), totals[last] - totals[first], 0)
    is_cut = ((times[first] < start) & (times[last] > start)) | ((times[first] < end) & (times[last] > end))
    for own in map(slice, first[is_cut], last[is_cut] + 1):
        rises[group[own.start]] = growth(times[own], totals[own], start, end)
    return rises
