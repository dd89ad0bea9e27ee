"""Syncs and copies, and the device idle time that each one causes.

Time blocked in a sync is not lost: the device is working. What is lost comes after, when the queue is empty and any
wait of the host's is a wait of the device's too. Had the host not blocked, it would be ahead by that much.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import is_among, ratio, sum_by, take
from unstall.analysis.ledger import Bucket
from unstall.analysis.stacks import Line, Profile, where
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.store.tables import SYNCS, TRANSFERS, ThreadState

_TABLES = {Bucket.sync: SYNCS, Bucket.transfer: TRANSFERS}
# Saving and compiling wait for the device by themselves.
_HIDEABLE = (Bucket.input, Bucket.epoch_boundary, Bucket.gc, Bucket.other)


@dataclass(frozen=True)
class Site:
    where: Line | None
    count: int
    host_s: float  # in the calls, mostly waiting for earlier work
    idle_s: float  # of the device, in the calls and after them


@dataclass(frozen=True)
class Crossings:
    rows: Columns  # of every thread, with `idle`
    during: Array  # for each segment of the timeline, the time lost in these calls
    after: Array  # and the time lost after them that queued work would have covered

    def profile(self, trainer: Trainer) -> Profile:
        return trainer.stacks.at_calls(self.rows.stack, self.rows.idle, ThreadState.BLOCKED)

    def sites(self, trainer: Trainer) -> list[Site]:
        """The costliest first."""
        stacks, stack = np.unique(self.rows.stack, return_inverse=True)
        parts = (np.ones(len(stack)), self.rows.end - self.rows.start, self.rows.idle)
        sums = np.column_stack([sum_by(stack, part, len(stacks)) for part in parts])
        by_line: dict[Line | None, Array] = {}
        for number, row in zip(stacks.tolist(), sums, strict=True):
            line = where(trainer.stacks.stack(number))
            by_line[line] = by_line.get(line, 0) + row
        sites = (Site(line, int(row[0]), float(row[1]), float(row[2])) for line, row in by_line.items())
        return sorted(sites, key=lambda site: (-site.idle_s, -site.host_s))


def crossings(trainer: Trainer, lost: Array) -> dict[Bucket, Crossings]:
    """For `sync` and `transfer`. `lost` is the time of each segment that they may answer for."""
    timeline = trainer.timeline
    step = np.searchsorted(trainer.steps.time, timeline.start, side="right")
    is_crossing = is_among(timeline.bucket, tuple(_TABLES))
    blocked = np.where(is_crossing, timeline.end - timeline.start - timeline.lost, 0).clip(min=0)
    exposed = _exposed(blocked, lost * _hideable_share(trainer), step)
    steps = len(trainer.steps) + 1
    blame = ratio(blocked, sum_by(step, blocked, steps)[step])  # each call's share of what its step exposes
    idle = np.where(is_crossing, lost, 0) + blame * sum_by(step, exposed, steps)[step]
    result = {}
    for bucket, table in _TABLES.items():
        rows = trainer.log.rows(table).sorted_by("start")
        rows = rows[(rows.start >= trainer.start) & (rows.start < trainer.end)]
        own, is_mine = np.flatnonzero(rows.thread == trainer.thread), timeline.bucket == bucket
        call = take(own, np.searchsorted(rows.start[own], timeline.end[is_mine]) - 1, -1)
        rows = rows.replace(idle=sum_by(call, idle[is_mine], len(rows)))
        result[bucket] = Crossings(rows, lost * is_mine, exposed * sum_by(step, blame * is_mine, steps)[step])
    return result


def _exposed(blocked: Array, hideable: Array, step: Array) -> Array:
    """Time blocked is credit, which the waits after it use up. What is left lapses when the next step begins."""
    is_first = np.diff(step, prepend=step[:1]) > 0
    lapsing = np.where(is_first, sum_by(step, blocked, int(step.max()) + 1)[np.roll(step, 1)], 0)
    debits = np.column_stack([lapsing, hideable]).ravel()
    credits = np.column_stack([np.zeros(len(blocked)), blocked]).ravel()
    unpaid = -np.minimum.accumulate(np.cumsum(credits - debits).clip(max=0))
    return (debits - np.diff(unpaid, prepend=0))[1::2].clip(0, hideable)  # type: ignore[no-any-return]


def _hideable_share(trainer: Trainer) -> Array:
    """A host that ran ahead would not make workers any faster: it would only wait longer for the same batch."""
    timeline = trainer.timeline
    share = is_among(timeline.bucket, _HIDEABLE).astype(float)
    waits = np.flatnonzero(timeline.bucket == Bucket.input)
    middle = (timeline.start[waits] + timeline.end[waits]) / 2
    for loader in trainer.loaders:
        pulls = loader.pulls[loader.pulls.is_outermost & (loader.epochs.workers[loader.pulls.epoch] > 0)]
        pull = np.searchsorted(pulls.start, middle) - 1
        inside = middle < take(pulls.end, pull, -np.inf)
        share[waits[inside]] = ratio(pulls.sampler + pulls.receive, pulls.end - pulls.start)[pull[inside]].clip(max=1)
    return share
