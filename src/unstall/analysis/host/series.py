"""What the monitor saw of a rank's host, moment by moment."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank
from unstall.timeline.arrays import ratio
from unstall.timeline.host import Monitor
from unstall.timeline.table import Array, Floats, Instants


@dataclass(frozen=True, eq=False)
class Series(Instants):
    value: Floats


def levels(times: Array, values: Array) -> Series:
    """Without what was unknown."""
    return Series(times, values.astype(float))[values >= 0]


def rates(times: Array, totals: Array) -> Series:
    """How fast a running total rose, at the middle of each interval."""
    known = levels(times, totals)
    return levels((known.time[1:] + known.time[:-1]) / 2, ratio(np.diff(known.value), np.diff(known.time)))


def process_memory(monitor: Monitor, rank: Rank) -> dict[str, Series]:
    """The training process's, and the sum of what is private to its workers, since they share the rest with it."""
    rows = monitor.processes.sorted_by(monitor.processes.time)
    own = rows[rows.pid == rank.process.pid]
    workers = rows[np.isin(rows.pid, [process.pid for process in rank.timeline.processes[1:]])]
    moments = np.unique(own.time)
    changes = np.zeros(len(moments) + 1)
    workers = workers.sorted_by(workers.pid)
    for each in np.split(np.arange(len(workers)), np.flatnonzero(np.diff(workers.pid)) + 1):
        known = levels(workers.time[each], workers.private[each])
        if len(known):  # a reading holds until the next one, or until the worker was last seen
            places = np.searchsorted(moments, np.append(known.time, workers.time[each[-1]] + 1e-3) - 1e-4)
            np.add.at(changes, places, np.diff(known.value, prepend=0, append=0))
    found = {"trainer": levels(own.time, own.anonymous)}
    if (total := np.cumsum(changes)[:-1]).any():
        found["workers (private)"] = levels(moments, total)[total > 0]  # zero is not read yet
    return found
