"""Lost time: the time in which the device did no useful work. It is defined here and nowhere else."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.host_time import HostTime, over_gaps, spans_in
from unstall.analysis.loop.own_code import own_code_in_forward
from unstall.timeline.arrays import count_before, is_among, ratio, sum_by, take
from unstall.timeline.codes import MODEL_CATEGORIES, SAME_INSTANT_S, Activity, Category, ThreadState, WorkKind
from unstall.timeline.device import Device, DeviceWork
from unstall.timeline.intervals import clipped, outside, overlap, union, without
from unstall.timeline.model import MAIN, Data, Timeline
from unstall.timeline.table import Array, Floats, Intervals

# An idle device starts on work within about this long of its launch, so that wait belongs to a late launch too.
LAUNCH_LATENCY_S = 30e-6


@dataclass(frozen=True, eq=False)
class Spans(HostTime):
    """The host's spans, with what the device did during each."""

    lost: Floats
    gil: Floats  # the part of `lost` in which the thread waited for the GIL
    backlog: Floats  # the seconds of work that the device still had to do at the span's start


def with_lost_time(spans: HostTime, timeline: Timeline) -> Spans:
    """Where the device's time is unknown nothing is lost here, and callers must say unknown and not zero."""
    gil, backlog = np.zeros(len(spans)), np.zeros(len(spans))
    if Data.DEVICE_TIME in timeline.unknown:
        return Spans(**vars(spans), lost=np.zeros(len(spans)), gil=gil, backlog=backlog)
    is_model = is_among(spans.category, MODEL_CATEGORIES)
    if timeline.devices:
        lost = np.mean([_lost_on(device, spans, is_model) for device in timeline.devices], axis=0)
        backlog = np.max([_backlog(device, spans) for device in timeline.devices], axis=0)
    else:  # the CPU works on the model exactly while the thread is in it
        lost = spans.seconds
        lost *= ~is_model
    # Our own work on request, and time of which there is no record, are nobody's fault.
    excused = np.append(np.flatnonzero(spans.activity == Activity.PROFILER), over_gaps(spans, timeline.gaps))
    if (waited := _gil_waits(spans, timeline)) is not None:
        # Slowed work is lost only if the device ran dry for it.
        gil = np.where(is_model, (waited - backlog).clip(min=0), np.minimum(waited, lost))
        lost = np.maximum(lost, gil)
        gil[excused] = 0
    if (own := own_code_in_forward(spans, timeline)) is not None:
        own *= 1 - ratio(gil, spans.seconds)  # its share is of the time in which the thread could run
        lost = np.maximum(lost, gil + (own - backlog).clip(min=0))
    lost[excused] = 0
    return Spans(**vars(spans), lost=lost, gil=gil, backlog=backlog)


def _lost_on(device: Device, spans: HostTime, is_model: Array) -> Floats:
    """Its idle time, and communication that no compute overlaps."""
    lost = idle_in(spans, device.work)
    if not device.shows_gaps:
        lost *= ~is_model
    if len(device.unrecorded):
        lost = (lost - overlap(spans, device.unrecorded)).clip(min=0)
    lost += exposed_communication(device, spans)
    lost[spans.start >= device.known_until] = 0
    return lost


def exposed_communication(device: Device, spans: HostTime) -> Floats:
    """It is charged to the span that queued it, and so may be longer than that span."""
    work = device.work
    if not len(collectives := work[work.kind == WorkKind.COMMUNICATION]):
        return np.zeros(len(spans))
    compute = work[work.kind == WorkKind.COMPUTE]
    if not device.shows_gaps:
        span = count_before(spans.start, collectives.queued - SAME_INSTANT_S) - 1
        span[collectives.queued > spans.end[-1] + SAME_INSTANT_S] = -1
        return sum_by(span, idle_in(_once_queued(collectives), compute), len(spans))
    # Collectives on different streams overlap, and some were queued before the loop or by another thread.
    collectives = collectives.sorted_by(collectives.start)
    start = np.maximum(collectives.start, np.append(-np.inf, np.maximum.accumulate(collectives.end)[:-1]))
    own = clipped(Intervals(start, np.maximum(start, collectives.end)), spans.start[0], spans.end[-1])
    calls = spans_in(spans, Category.peers)
    calls = calls if len(calls) else np.arange(len(spans))
    span = calls[(count_before(spans.start[calls], collectives.queued) - 1).clip(min=0)]
    return sum_by(span, idle_in(own, compute).clip(min=0), len(spans))


@dataclass(frozen=True, eq=False)
class Gaps:
    """A device's idle time as three sets. All of it is lost, but only the first is the host's doing."""

    host: Intervals  # nothing was queued
    queued: Intervals  # the next work had been launched, and the device or another stream held it back
    unknown: Intervals  # events may be missing


def gaps_of(device: Device, start: float, end: float) -> Gaps:
    """For a device that shows its gaps. The work that ends a gap tells whose it is."""
    work = device.work.sorted_by(device.work.start)
    gaps = outside(union(work), start, end)
    is_unknown = (overlap(gaps, device.doubtful) > 0) | (overlap(gaps, device.unrecorded) > 0)
    unknown, gaps = without(gaps[is_unknown], device.unrecorded), gaps[~is_unknown]
    queued = take(work.queued, count_before(work.start, gaps.end), np.inf).clip(gaps.start, gaps.end)
    is_prompt = (queued > gaps.start) & (gaps.end - queued < LAUNCH_LATENCY_S)
    queued = np.where(is_prompt, gaps.end, queued)
    return Gaps(
        Intervals(gaps.start, queued)[queued > gaps.start], Intervals(queued, gaps.end)[gaps.end > queued], unknown
    )


def lost_to_host(spans: Spans, timeline: Timeline) -> Floats:
    """The part of each span's lost time that the host's doings in it can be blamed for."""
    if not any(device.shows_gaps for device in timeline.devices):
        return spans.lost
    each = [overlap(spans, gaps_of(device, spans.start[0], spans.end[-1]).host) for device in timeline.devices]
    return np.asarray(np.minimum(np.mean(each, axis=0), spans.lost))


def _once_queued(work: DeviceWork) -> Intervals:
    """Work covers a wait of the host's only from when the host has moved on from queueing it."""
    return Intervals(np.maximum(work.start, work.queued), np.maximum(work.end, work.queued))


def idle_in(intervals: Intervals, work: DeviceWork) -> Floats:
    """The seconds of each interval in which none of `work` ran."""
    busy = _once_queued(work)
    busy = busy.sorted_by(busy.start)
    first, last = intervals.start.min(initial=np.inf), intervals.end.max(initial=-np.inf)
    start = np.append(first, np.maximum.accumulate(busy.end)).clip(first, last)
    end = np.append(busy.start, last).clip(first, last)
    return overlap(intervals, Intervals(start, end)[end > start])


def _backlog(device: Device, spans: HostTime) -> Floats:
    latest = count_before(device.work.queued, spans.start + SAME_INSTANT_S) - 1
    done = take(np.maximum.accumulate(device.work.end), latest, -np.inf)
    done[spans.start >= device.known_until] = spans.end[-1]
    return np.asarray((done - spans.start).clip(min=0))


def _gil_waits(spans: HostTime, timeline: Timeline) -> Floats | None:
    """Seconds for each span. Each sample stands for the time since the one before."""
    waits = timeline.samples[timeline.samples.state == ThreadState.WAITING_FOR_GIL]
    waits = waits[(waits.process == MAIN) & (waits.thread == timeline.thread)]
    if not len(waits):
        return None
    weight = np.minimum(waits.weight, np.diff(waits.time, prepend=-np.inf))
    total = np.cumsum(weight)
    times = np.column_stack([waits.time - weight, waits.time]).ravel()
    so_far = np.column_stack([total - weight, total]).ravel()
    seconds = np.diff(np.interp(np.append(spans.start, spans.end[-1]), times, so_far))
    return np.where(spans.category == Category.gc, 0, seconds)
