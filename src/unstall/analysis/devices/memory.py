"""A rank's memory at three moments of a step. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank
from unstall.timeline.codes import Moment
from unstall.timeline.table import Array


@dataclass(frozen=True)
class MemoryLevel:
    median_bytes: int
    max_bytes: int


@dataclass(frozen=True)
class MemoryUse:
    """By moment: `before_step`, `after_forward` and `after_backward`. None is unknown."""

    of: str  # "device" or "process"
    in_use: dict[str, MemoryLevel | None]
    reserved: dict[str, MemoryLevel | None]
    peak_bytes: int | None
    capacity_bytes: int | None
    steps_measured: int


def memory_use(rank: Rank, capacity: int | None) -> MemoryUse | None:
    rows = rank.timeline.memory
    if np.any(rows.reserved >= 0):  # any others are from before the device was found
        rows = rows[rows.reserved >= 0]
    if not np.any(rows.in_use >= 0):
        return None
    step = np.cumsum(rows.moment == Moment.BEFORE_STEP)
    moments = {name.lower(): rows.moment == moment for name, moment in vars(Moment).items() if name.isupper()}
    in_use, reserved = (
        {name: _level(column[chosen], step[chosen]) for name, chosen in moments.items()}
        for column in (rows.in_use, rows.reserved)
    )
    peak = int(rows.peak.max())
    of = "device" if rows.reserved[0] >= 0 else "process"
    return MemoryUse(of, in_use, reserved, peak if peak >= 0 else None, capacity, int(step[-1]))


def _level(readings: Array, step: Array) -> MemoryLevel | None:
    """A step may have several passes; its reading is the highest."""
    if not np.any(readings >= 0):
        return None
    by_step = np.maximum.reduceat(readings, np.flatnonzero(np.diff(step, prepend=-1)))
    return MemoryLevel(int(np.median(by_step)), int(by_step.max()))
