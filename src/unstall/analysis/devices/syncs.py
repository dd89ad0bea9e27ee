"""Syncs and copies, and the device idle time that each one causes.

Time blocked in a sync is not lost, since the device is working. But the sync empties the device's queue, so the
device then idles during any wait of the host's. Had the host not blocked, it would have been ahead by that much.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.idle import lost_to_host
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.timeline.arrays import count_before, is_among, ratio, sum_by, take
from unstall.timeline.codes import MODEL_CATEGORIES, Category, ThreadState
from unstall.timeline.device import Copies, Syncs
from unstall.timeline.stacks import Line, where
from unstall.timeline.table import Array, Floats, Integers, Table

S = TypeVar("S", bound=Syncs)
_BLOCKING = (Category.sync, Category.transfer)
# Saving and compiling wait for the device by themselves.
_HIDEABLE = (Category.input, Category.epoch_boundary, Category.gc, Category.other)
_STEPS_AT_ONCE = 2048


@dataclass(frozen=True)
class Site:
    where: Line | None
    count: int
    host_s: float  # in the calls, mostly waiting for earlier work
    idle_s: float  # of the device, in the calls and after them


@dataclass(frozen=True, eq=False)
class Losses(Table):
    """The spans that lost time to one kind of call."""

    span: Integers
    during: Floats  # the span is such a call
    after: Floats  # queued work would have hidden this much of the span
    caused: Floats  # what such a call lost, and its share of what was lost after it in its step


@dataclass(frozen=True)
class BlockingCalls(Generic[S]):
    rows: S  # of every thread
    idle: Floats  # for each of them
    spans: Losses

    def profile(self, rank: Rank) -> Profile:
        return rank.stacks.at_calls(self.rows.stack, self.idle, ThreadState.BLOCKED)

    def sites(self, rank: Rank) -> list[Site]:
        """The costliest first."""
        stacks, stack = np.unique(self.rows.stack, return_inverse=True)
        parts = (np.ones(len(stack)), self.rows.seconds, self.idle)
        sums = np.column_stack([sum_by(stack, part, len(stacks)) for part in parts])
        by_line: dict[Line | None, Array] = {}
        for number, row in zip(stacks.tolist(), sums, strict=True):
            line = where(rank.stacks.stack(number))
            by_line[line] = by_line.get(line, 0) + row
        sites = (Site(line, int(row[0]), float(row[1]), float(row[2])) for line, row in by_line.items())
        return sorted(sites, key=lambda site: (-site.idle_s, -site.host_s))


def blocking_calls(
    rank: Rank, lost: Array, *, in_model: bool = False
) -> tuple[BlockingCalls[Syncs], BlockingCalls[Copies]]:
    """`lost` is the time of each span that they may answer for.

    With `in_model`, they also answer for the gaps that follow them inside the model's phases, which a trace shows.
    """
    if rank.timeline.traced:
        lost = np.minimum(lost, lost_to_host(rank.spans, rank.timeline))
    spans, devices, hideable = rank.spans, rank.timeline.devices, lost * _hideable_shares(rank, in_model)
    # Nothing carries over from one step to the next, so a long run is taken a few thousand steps at a time.
    firsts = np.maximum.accumulate(count_before(spans.start, rank.steps.time[_STEPS_AT_ONCE::_STEPS_AT_ONCE]))
    bounds = itertools.pairwise(np.unique([0, *firsts, len(spans)]).tolist())
    parts = [_losses(rank, lost, hideable, slice(first, last)) for first, last in bounds]

    def charged(rows: S, category: Category) -> BlockingCalls[S]:
        rows = rows[(rows.start >= rank.start) & (rows.start < rank.end)]
        rows, losses = rows.sorted_by(rows.start), Losses.join(part[category] for part in parts)
        own = np.flatnonzero(rows.thread == rank.timeline.thread)
        call = take(own, count_before(rows.start[own], spans.end[losses.span]) - 1, -1)
        return BlockingCalls(rows, sum_by(call, losses.caused, len(rows)), losses)

    return (
        charged(Syncs.join(device.syncs for device in devices), Category.sync),
        charged(Copies.join(device.copies for device in devices), Category.transfer),
    )


def _losses(rank: Rank, lost: Array, hideable: Array, part: slice) -> dict[Category, Losses]:
    """For whole steps."""
    spans, lost = rank.spans[part], lost[part]
    is_blocking = is_among(spans.category, _BLOCKING)
    if not is_blocking.any():
        return dict.fromkeys(_BLOCKING, Losses.of())
    step = count_before(rank.steps.time, spans.start, or_at=True)
    step -= step[0]

    def of_its_step(seconds: Array) -> Array:
        return np.bincount(step, seconds)[step]

    blocked = np.where(is_blocking, spans.seconds - spans.lost, 0).clip(min=0)
    exposed = _exposed(blocked, hideable[part], step)
    blame = ratio(blocked, of_its_step(blocked))  # each call's share of what its step exposes
    caused = lost + blame * of_its_step(exposed)
    losses = {}
    for category in _BLOCKING:
        is_own = is_among(spans.category, (category,))
        own = Losses(
            np.arange(part.start, part.stop), lost * is_own, exposed * of_its_step(blame * is_own), caused * is_own
        )
        losses[category] = own[own.during + own.after + own.caused > 0]
    return losses


def _exposed(blocked: Array, hideable: Array, step: Array) -> Floats:
    """Time blocked is credit, which the waits after it use up. What is left lapses when the next step begins."""
    is_first = np.diff(step, prepend=step[:1]) > 0
    lapsing = np.where(is_first, np.bincount(step, blocked)[np.roll(step, 1)], 0)
    debits = np.column_stack([lapsing, hideable]).ravel()
    credits = np.column_stack([np.zeros(len(blocked)), blocked]).ravel()
    unpaid = -np.minimum.accumulate(np.cumsum(credits - debits).clip(max=0))
    return np.asarray((debits - np.diff(unpaid, prepend=0))[1::2].clip(0, hideable))


def _hideable_shares(rank: Rank, in_model: bool) -> Floats:
    """Of each span. A host that ran ahead would not make workers any faster: it would only wait longer for them."""
    spans, waits = rank.spans, spans_in(rank.spans, Category.input)
    hideable = (*_HIDEABLE, *MODEL_CATEGORIES) if in_model else _HIDEABLE
    shares, middle = is_among(spans.category, hideable).astype(float), (spans.start[waits] + spans.end[waits]) / 2
    for loader in rank.loaders:
        calls = loader.next_calls
        calls = calls[calls.is_outermost & (loader.epochs.workers[calls.epoch] > 0)]
        call = count_before(calls.start, middle) - 1
        inside = middle < take(calls.end, call, -np.inf)
        shares[waits[inside]] = ratio(calls.sampler + calls.receive, calls.seconds)[call[inside]].clip(max=1)
    return shares
