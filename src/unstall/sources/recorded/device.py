"""The devices' busy intervals, from events at the edges of phases and from samples of their queues.

Events show for certain that a device was busy from when the host had queued a phase until the device finished it.
In the rest of a span the device may have run dry, and samples tell for how much of it.
"""

from __future__ import annotations

import math

import numpy as np

from unstall.sources.recorded.numbering import Numbering
from unstall.store import tables
from unstall.store.decoding import Rows
from unstall.store.reader import ProcessLog
from unstall.timeline.arrays import LENGTH_CLASSES, count_before, is_among, length_class, share_by, take
from unstall.timeline.codes import SAME_INSTANT_S, USEFUL, Activity, WorkKind
from unstall.timeline.device import Copies, Device, DeviceWork, QueueSamples, Syncs
from unstall.timeline.facts import DeviceInfo, Problem
from unstall.timeline.model import CPU, HostSpans
from unstall.timeline.stacks import NO_STACK
from unstall.timeline.table import Array, Floats

_KINDS = {Activity.TRANSFER: WorkKind.COPY, Activity.COLLECTIVE: WorkKind.COMMUNICATION}
_KIND_OF = np.array([_KINDS.get(activity, WorkKind.COMPUTE) for activity in range(256)], dtype=np.uint8)
# An event on an idle stream is done within about this long.
_EVENT_DELAY_S = 100e-6
_LONGEST_WEIGHT_S = 0.2


def device_info_of(log: ProcessLog, thread: int) -> DeviceInfo:
    """The first device's. One whose first events could not be read is not timed."""
    info = next((each for each in reversed(log.notes(DeviceInfo)) if not each.number), CPU)
    has_failed = any(each.probe == "device" for each in log.notes(Problem))
    is_unread = has_failed and info.name != CPU.name and log.count(tables.DEVICE_PROGRESS, thread) <= 1
    return DeviceInfo(info.name, is_timed=False) if is_unread else info


def devices_of(log: ProcessLog, thread: int, spans: HostSpans, stack_numbers: Numbering) -> list[Device]:
    """The thread's syncs and copies are all given to the first."""

    def calls(table: tables.Table, thread: int | None = None) -> Rows:
        rows = log.rows(table, thread)
        return rows.replace(stack=stack_numbers(rows.stack)).sorted_by(rows.start)

    def device(info: DeviceInfo, progress: Rows, syncs: Syncs, copies: Copies) -> Device:
        samples = _samples(log.rows(tables.QUEUE_SAMPLES, thread), calls(tables.HIDDEN_SYNCS, thread), info.number)
        is_unread = spans.start >= progress.queued.max(initial=-np.inf) - SAME_INSTANT_S
        unfinished = is_among(spans.activity, USEFUL) & is_unread
        known_until = float(spans.end[unfinished.argmax()]) if unfinished.any() else math.inf
        return Device(info, _work(progress, spans, samples), False, known_until, syncs, copies, samples)

    first, further = device_info_of(log, thread), log.rows(tables.FURTHER_PROGRESS, thread)
    if not first.is_timed or first.name == CPU.name:
        return []
    syncs, copies = calls(tables.SYNCS).typed(Syncs), calls(tables.TRANSFERS).typed(Copies)
    others = {each.number: each for each in log.notes(DeviceInfo) if each.number}
    return [
        device(first, log.rows(tables.DEVICE_PROGRESS, thread), syncs, copies),
        *(device(info, further[further.device == number], Syncs.of(), Copies.of()) for number, info in others.items()),
    ]


def _samples(rows: Rows, syncs: Rows, number: int) -> QueueSamples:
    weight = np.diff(rows.time, prepend=rows.time[:1]).clip(SAME_INSTANT_S, _LONGEST_WEIGHT_S)
    # A sync begins just after the sample that found it.
    sync = count_before(syncs.end, rows.time)
    is_in_sync = take(syncs.start, sync, np.inf) < np.append(rows.time[1:], np.inf)[: len(rows)]
    is_busy = (rows.busy >> number & 1).astype(bool)
    return QueueSamples(rows.time, weight, is_busy, np.where(is_in_sync, take(syncs.stack, sync, NO_STACK), NO_STACK))


def _work(progress: Rows, spans: HostSpans, samples: QueueSamples) -> DeviceWork:
    """A row for each span that queued work. Where in the span the device idled is unknown, so that is put first."""
    first, last = (count_before(progress.queued, each + SAME_INSTANT_S) - 1 for each in (spans.start, spans.end))
    before, after = (take(np.maximum.accumulate(progress.done), each, -np.inf) for each in (first, last))
    has_event, kind = last > first, _KIND_OF[spans.activity]
    dry_from = before.clip(spans.start, spans.end)
    idle = _idle_shares(spans, dry_from, has_event & (after > spans.end + _EVENT_DELAY_S), samples)
    idle[kind != WorkKind.COMPUTE] = 0  # the stream is held up for as long as the call lasts
    start = np.maximum(before, spans.end - (1 - idle) * (spans.end - dry_from))
    end = np.where(has_event, np.maximum(after, start), spans.end)
    return DeviceWork(start, end, kind, spans.start, spans.end)[has_event | (end > start)]


def _idle_shares(spans: HostSpans, dry_from: Array, leaves_work: Array, samples: QueueSamples) -> Floats:
    """Of each span from `dry_from` on. Most have no sample, so each takes the share of those that are like it."""
    span = count_before(spans.start, samples.time) - 1
    is_open = (samples.time > take(dry_from, span, np.inf)) & (samples.time <= take(spans.end, span, -np.inf))
    samples, span, is_model = samples[is_open], span[is_open], is_among(spans.activity, USEFUL)
    phase = spans.activity.astype(np.uint16) * 2 + leaves_work
    shares = np.where(is_model, 0.0, 1.0)  # with no sample at all, only the model is taken to queue work
    for group in (np.where(is_model, 2 * Activity.COUNT, phase), phase):
        shares = _refined(shares, group, span, samples)
    return _refined(shares, phase * LENGTH_CLASSES + length_class(spans.end - dry_from), span, samples)


def _refined(shares: Array, group: Array, span: Array, samples: QueueSamples) -> Floats:
    sampled = share_by(group[span], ~samples.is_busy, samples.weight, int(group.max(initial=0)) + 1)[group]
    return np.where(np.isnan(sampled), shares, sampled)
