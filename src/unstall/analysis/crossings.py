"""Syncs and copies, and the device idle time that each one causes.

Time blocked in a sync is not lost: the device is working. What is lost comes after, when the queue is empty and any
wait of the host's is a wait of the device's too. Had the host not blocked, it would be ahead by that much.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import count_before, is_among, ratio, sum_by, take
from unstall.analysis.ledger import Bucket, segments_in
from unstall.analysis.stacks import Line, Profile, where
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns, selected
from unstall.store.tables import SYNCS, TRANSFERS
from unstall.timeline.codes import ThreadState

_TABLES = {Bucket.sync: SYNCS, Bucket.transfer: TRANSFERS}
# Saving and compiling wait for the device by themselves.
_HIDEABLE = (Bucket.input, Bucket.epoch_boundary, Bucket.gc, Bucket.other)
_STEPS_AT_ONCE = 2048


@dataclass(frozen=True)
class Site:
    where: Line | None
    count: int
    host_s: float  # in the calls, mostly waiting for earlier work
    idle_s: float  # of the device, in the calls and after them


@dataclass(frozen=True)
class Crossings:
    rows: Columns  # of every thread, with `idle`
    segments: Columns  # each `segment` of the timeline that lost time `during` these calls, or `after` them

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
    timeline, hideable_shares = trainer.timeline, _hideable_shares(trainer)
    # Nothing carries over from one step to the next, so a long run is taken a few thousand steps at a time.
    firsts = np.maximum.accumulate(np.searchsorted(timeline.start, trainer.steps.time[_STEPS_AT_ONCE::_STEPS_AT_ONCE]))
    bounds = itertools.pairwise(np.unique([0, *firsts, len(timeline)]).tolist())
    parts = [_charge(trainer, lost, hideable_shares, slice(first, last)) for first, last in bounds]
    result = {}
    for bucket, table in _TABLES.items():
        rows = trainer.log.rows(table).sorted_by("start")
        rows = rows.where((rows.start >= trainer.start) & (rows.start < trainer.end))
        inside, segments = (Columns.join(each) for each in zip(*(part.pop(bucket) for part in parts), strict=True))
        own = np.flatnonzero(rows.thread == trainer.thread)
        call = take(own, count_before(rows.start[own], inside.end) - 1, -1)
        result[bucket] = Crossings(rows.replace(idle=sum_by(call, inside.idle, len(rows))), segments)
    return result


def _charge(
    trainer: Trainer, lost: Array, hideable_shares: Columns, part: slice
) -> dict[Bucket, tuple[Columns, Columns]]:
    """For whole steps: the `end` and the `idle` time of each segment in a call, and `Crossings.segments`."""
    timeline, lost = trainer.timeline[part], lost[part]
    is_crossing = is_among(timeline.bucket, tuple(_TABLES))
    if not is_crossing.any():  # one segment gives the same empty tables as all
        timeline, lost, is_crossing, part = timeline[:1], lost[:1], is_crossing[:1], slice(part.start, part.start + 1)
    step = count_before(trainer.steps.time, timeline.start, or_at=True)
    step -= step[0]
    share = is_among(timeline.bucket, _HIDEABLE).astype(float)
    known = hideable_shares[slice(*np.searchsorted(hideable_shares.segment, [part.start, part.stop]))]
    share[known.segment - part.start] = known.share

    def of_its_step(seconds: Array) -> Array:
        return np.bincount(step, seconds)[step]

    blocked = np.where(is_crossing, timeline.end - timeline.start - timeline.lost, 0).clip(min=0)
    exposed = _exposed(blocked, lost * share, step)
    blame = ratio(blocked, of_its_step(blocked))  # each call's share of what its step exposes
    idle = lost + blame * of_its_step(exposed)
    charged = {}
    for bucket in _TABLES:
        is_mine = is_among(timeline.bucket, (bucket,))
        during, after = lost * is_mine, exposed * of_its_step(blame * is_mine)
        segments = Columns(segment=np.arange(part.start, part.stop), during=during, after=after)
        charged[bucket] = Columns(end=timeline.end, idle=idle)[is_mine], segments[during + after > 0]
    return charged


def _exposed(blocked: Array, hideable: Array, step: Array) -> Array:
    """Time blocked is credit, which the waits after it use up. What is left lapses when the next step begins."""
    is_first = np.diff(step, prepend=step[:1]) > 0
    lapsing = np.where(is_first, np.bincount(step, blocked)[np.roll(step, 1)], 0)
    debits = np.column_stack([lapsing, hideable]).ravel()
    credits = np.column_stack([np.zeros(len(blocked)), blocked]).ravel()
    unpaid = -np.minimum.accumulate(np.cumsum(credits - debits).clip(max=0))
    return (debits - np.diff(unpaid, prepend=0))[1::2].clip(0, hideable)  # type: ignore[no-any-return]


def _hideable_shares(trainer: Trainer) -> Columns:
    """The `share` for each `segment` of input.

    A host that ran ahead would not make workers any faster: it would only wait longer for the same batch.
    """
    timeline = trainer.timeline
    waits = segments_in(timeline, Bucket.input)
    middle, share = (timeline.start[waits] + timeline.end[waits]) / 2, np.ones(len(waits))
    for loader in trainer.loaders:
        pulls = selected(loader.pulls, loader.pulls.is_outermost & (loader.epochs.workers[loader.pulls.epoch] > 0))
        pull = count_before(pulls.start, middle) - 1
        inside = middle < take(pulls.end, pull, -np.inf)
        share[inside] = ratio(pulls.sampler + pulls.receive, pulls.end - pulls.start)[pull[inside]].clip(max=1)
    return Columns(segment=waits, share=share)
