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
from unstall.timeline.arrays import (
    LENGTH_CLASSES,
    count_before,
    is_among,
    length_class,
    ratio,
    share_by,
    stretches,
    sum_by,
    take,
)
from unstall.timeline.codes import MODEL_CATEGORIES, Category, ThreadState
from unstall.timeline.device import Copies, QueueSamples, Syncs
from unstall.timeline.stacks import NO_STACK, Line, where
from unstall.timeline.table import Array, Floats, Integers, Table

S = TypeVar("S", bound=Syncs)
_BLOCKING = (Category.sync, Category.transfer)
# Saving and compiling wait for the device by themselves.
_HIDEABLE = (Category.input, Category.epoch_boundary, Category.gc, Category.other, *MODEL_CATEGORIES)
_STEPS_AT_ONCE = 2048
# One or two may be an operator that happened to end with the device's work.
_FEWEST_SYNC_SAMPLES = 3


@dataclass(frozen=True)
class Site:
    where: Line | None
    count: int | None  # None for a sync inside an operator, which is only sampled
    host_s: float  # in the calls, mostly waiting for earlier work
    idle_s: float  # of the device, in the calls and after them


@dataclass(frozen=True, eq=False)
class Losses(Table):
    """The spans that lost time to one kind of call."""

    span: Integers
    during: Floats  # the span is such a call
    after: Floats  # queued work would have hidden this much of the span
    caused: Floats  # what such a call lost, and its share of what was lost after it


@dataclass(frozen=True, eq=False)
class HiddenSyncs(Table):
    """A row for each stack that was found waiting for the device inside an operator."""

    stack: Integers
    seconds: Floats
    idle: Floats


@dataclass(frozen=True)
class BlockingCalls(Generic[S]):
    rows: S  # of every thread
    idle: Floats  # for each of them
    spans: Losses
    hidden: HiddenSyncs

    @property
    def host_s(self) -> float:
        return float(self.rows.seconds.sum() + self.hidden.seconds.sum())

    @property
    def idle_s(self) -> float:
        return float(self.idle.sum() + self.hidden.idle.sum())

    def profile(self, rank: Rank) -> Profile:
        stacks, idle = np.append(self.rows.stack, self.hidden.stack), np.append(self.idle, self.hidden.idle)
        return rank.stacks.at_calls(stacks, idle, ThreadState.BLOCKED)

    def sites(self, rank: Rank) -> list[Site]:
        """The costliest first."""
        stacks, stack = np.unique(np.append(self.rows.stack, self.hidden.stack), return_inverse=True)
        seconds, idle = np.append(self.rows.seconds, self.hidden.seconds), np.append(self.idle, self.hidden.idle)
        parts = (np.arange(len(stack)) < len(self.rows), seconds, idle)
        sums = np.column_stack([sum_by(stack, part, len(stacks)) for part in parts])
        by_line: dict[Line | None, Array] = {}
        for number, row in zip(stacks.tolist(), sums, strict=True):
            line = where(rank.stacks.stack(number))
            by_line[line] = by_line.get(line, 0) + row
        sites = (Site(line, int(row[0]) or None, float(row[1]), float(row[2])) for line, row in by_line.items())
        return sorted(sites, key=lambda site: (-site.idle_s, -site.host_s))


def blocking_calls(rank: Rank, lost: Array) -> tuple[BlockingCalls[Syncs], BlockingCalls[Copies]]:
    """`lost` is the time of each span that they may answer for."""
    if rank.timeline.traced:
        lost = np.minimum(lost, lost_to_host(rank.spans, rank.timeline))
    spans, devices, hideable = rank.spans, rank.timeline.devices, lost * _hideable_shares(rank)
    found, found_in, hidden = _sampled_syncs(rank)
    # Little carries over from one step to the next, so a long run is taken a few thousand steps at a time.
    firsts = np.maximum.accumulate(count_before(spans.start, rank.steps.time[_STEPS_AT_ONCE::_STEPS_AT_ONCE]))
    bounds = itertools.pairwise(np.unique([0, *firsts, len(spans)]).tolist())
    parts = [_losses(rank, lost, hideable, hidden, slice(first, last)) for first, last in bounds]

    def charged(rows: S, category: Category) -> BlockingCalls[S]:
        rows = rows[(rows.start >= rank.start) & (rows.start < rank.end)]
        rows, losses = rows.sorted_by(rows.start), Losses.join(part[category] for part in parts)
        own, is_call = np.flatnonzero(rows.thread == rank.timeline.thread), hidden[losses.span] == 0
        call = np.where(is_call, take(own, count_before(rows.start[own], spans.end[losses.span]) - 1, -1), -1)
        sampled = (
            _by_stack(found, found_in, hidden, losses[~is_call]) if category == Category.sync else HiddenSyncs.of()
        )
        return BlockingCalls(rows, sum_by(call, losses.caused, len(rows)), losses, sampled)

    return (
        charged(Syncs.join(device.syncs for device in devices), Category.sync),
        charged(Copies.join(device.copies for device in devices), Category.transfer),
    )


def _sampled_syncs(rank: Rank) -> tuple[QueueSamples, Integers, Floats]:
    """The samples that found a sync inside an operator, their spans, and each span's seconds in such syncs."""
    spans, samples = rank.spans, QueueSamples.join(device.samples for device in rank.timeline.devices[:1])
    samples = samples[(samples.time > rank.start) & (samples.time <= rank.end)]
    span = count_before(spans.start, samples.time) - 1
    is_sync = (samples.sync != NO_STACK) & (np.bincount(samples.sync)[samples.sync] >= _FEWEST_SYNC_SAMPLES)
    is_sync &= ~is_among(spans.category[span], _BLOCKING)
    if not is_sync.any():
        return samples[:0], span[:0], np.zeros(len(spans))
    group = spans.activity.astype(np.uint16) * LENGTH_CLASSES + length_class(spans.seconds)
    shares = np.nan_to_num(share_by(group[span], is_sync, samples.weight, int(group.max()) + 1))
    return samples[is_sync], span[is_sync], shares[group] * spans.seconds


def _by_stack(found: QueueSamples, found_in: Array, hidden: Array, losses: Losses) -> HiddenSyncs:
    stacks, stack = np.unique(found.sync, return_inverse=True)
    harm = ratio(sum_by(losses.span, losses.caused, len(hidden))[found_in], hidden[found_in]) + 1e-9
    seconds, idle = (sum_by(stack, weight, len(stacks)) for weight in (found.weight, found.weight * harm))
    return HiddenSyncs(stacks, seconds * hidden.sum() / seconds.sum(), idle * losses.caused.sum() / idle.sum())


def _losses(rank: Rank, lost: Array, hideable: Array, hidden: Array, part: slice) -> dict[Category, Losses]:
    """For whole steps."""
    spans, lost, hidden = rank.spans[part], lost[part], hidden[part]
    is_call = is_among(spans.category, _BLOCKING)
    if not is_call.any() and not hidden.any():
        return dict.fromkeys(_BLOCKING, Losses.of())
    blocked = np.where(is_call, spans.seconds - spans.lost, hidden).clip(min=0)
    cycle = _cycles(blocked, count_before(rank.steps.time, spans.start, or_at=True))

    def of_its_cycle(seconds: Array) -> Array:
        return np.bincount(cycle, seconds)[cycle]

    exposed = _exposed(blocked, hideable[part], cycle)
    blame = ratio(blocked, of_its_cycle(blocked))  # each call's share of what its cycle exposes
    during = lost * is_call
    caused, losses = during + blame * of_its_cycle(exposed), {}
    for category in _BLOCKING:
        is_own = is_among(spans.category, (category,)) | ((hidden > 0) & (category == Category.sync))
        after = exposed * of_its_cycle(blame * is_own)
        own = Losses(np.arange(part.start, part.stop), during * is_own, after, caused * is_own)
        losses[category] = own[own.during + own.after + own.caused > 0]
    return losses


def _cycles(blocked: Array, step: Array) -> Integers:
    """Numbers the spans from each step's longest wait for the device to the next step's. With none, from its end."""
    order = np.lexsort((blocked, step))
    begins = np.zeros(len(step), dtype=bool)
    begins[order[stretches(step[order])[1]]] = True
    return np.cumsum(begins)


def _exposed(blocked: Array, hideable: Array, cycle: Array) -> Floats:
    """Time blocked is credit, which the waits after it use up. What is left lapses when the next cycle begins."""
    is_first = np.diff(cycle, prepend=cycle[:1]) > 0
    lapsing = np.where(is_first, np.bincount(cycle, blocked)[np.roll(cycle, 1)], 0)
    debits = np.column_stack([lapsing, hideable]).ravel()
    credits = np.column_stack([np.zeros(len(blocked)), blocked]).ravel()
    unpaid = -np.minimum.accumulate(np.cumsum(credits - debits).clip(max=0))
    return np.asarray((debits - np.diff(unpaid, prepend=0))[1::2].clip(0, hideable))


def _hideable_shares(rank: Rank) -> Floats:
    """Of each span. A host that ran ahead would not make workers any faster: it would only wait longer for them."""
    spans, waits = rank.spans, spans_in(rank.spans, Category.input)
    shares, middle = is_among(spans.category, _HIDEABLE).astype(float), (spans.start[waits] + spans.end[waits]) / 2
    for loader in rank.loaders:
        calls = loader.next_calls
        calls = calls[calls.is_outermost & (loader.epochs.workers[calls.epoch] > 0)]
        call = count_before(calls.start, middle) - 1
        inside = middle < take(calls.end, call, -np.inf)
        shares[waits[inside]] = ratio(calls.sampler + calls.receive, calls.seconds)[call[inside]].clip(max=1)
    return shares
