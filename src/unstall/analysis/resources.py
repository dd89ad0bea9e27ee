"""What the monitor saw of a trainer's host, moment by moment."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import ratio
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog
from unstall.store.tables import PROCESSES


def levels(times: Array, values: Array) -> Columns:
    """A series: `time` and `value`, without what was unknown."""
    return Columns(time=times, value=values)[values >= 0]


def rates(times: Array, totals: Array) -> Columns:
    """How fast a running total rose, at the middle of each interval."""
    known = levels(times, totals)
    rise = ratio(np.diff(known.value).astype(float), np.diff(known.time))
    return levels((known.time[1:] + known.time[:-1]) / 2, rise)


def process_memory(monitor: ProcessLog, trainer: Trainer) -> dict[str, Columns]:
    """The trainer's, and the sum of what is private to its workers, since they share the rest with it."""
    rows = monitor.rows(PROCESSES).sorted_by("time")
    own = rows[rows.pid == trainer.log.process.pid]
    workers = rows[np.isin(rows.pid, [log.process.pid for log in trainer.logs[1:]])]
    moments = np.unique(own.time)
    changes = np.zeros(len(moments) + 1)
    workers = workers[np.argsort(workers.pid, kind="stable")]
    for each in np.split(np.arange(len(workers)), np.flatnonzero(np.diff(workers.pid)) + 1):
        known = levels(workers.time[each], workers.private[each])
        if len(known):  # a reading holds until the next one, or until the worker was last seen
            places = np.searchsorted(moments, np.append(known.time, workers.time[each[-1]] + 1e-3) - 1e-4)
            np.add.at(changes, places, np.diff(known.value, prepend=0, append=0))
    found = {"trainer": levels(own.time, own.anonymous)}
    if (total := np.cumsum(changes)[:-1]).any():
        found["workers (private)"] = levels(moments, total)[total > 0]  # zero is not read yet
    return found
