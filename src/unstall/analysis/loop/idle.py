"""Lost time: the time in which the device did no useful work. It is defined here and nowhere else."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.host_time import HostTime, over_gaps, spans_in
from unstall.analysis.loop.own_code import own_code_in_forward
from unstall.timeline.arrays import count_before, is_among, ratio, sum_by, take
from unstall.timeline.codes import MODEL_CATEGORIES, SAME_INSTANT_S, Activity, Category, ThreadState, WorkKind
from unstall.timeline.device import Device, DeviceWork
from unstall.timeline.intervals import clipped, outside, overlap, union, without
from unstall.timeline.model import MAIN, Data, Timeline
from unstall.timeline.table import Floats, Intervals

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
        lost = np.mean([lost_on(device, spans) for device in _as_counted(timeline.devices)], axis=0)
        backlog = np.max([_backlog(device, spans) for device in timeline.devices], axis=0)
    else:  # the CPU works on the model exactly while the thread is in it
        lost = spans.seconds
        lost *= ~is_model
    # Our own work on request, and time of which there is no record, are nobody's fault.
    excused = np.append(np.flatnonzero(spans.activity == Activity.PROFILER), over_gaps(spans, timeline.gaps))
    is_assumed_busy = not timeline.has_queue_samples  # whenever the host is in the model
    if (waited := _gil_waits(spans, timeline)) is not None:
        # Slowed work is lost only if the device ran dry for it.
        gil = np.where(is_model & is_assumed_busy, (waited - backlog).clip(min=0), np.minimum(waited, lost))
        lost = np.maximum(lost, gil)
        gil[excused] = 0
    if is_assumed_busy and (own := own_code_in_forward(spans, timeline)) is not None:
        own *= 1 - ratio(gil, spans.seconds)  # its share is of the time in which the thread could run
        lost = np.maximum(lost, gil + (own - backlog).clip(min=0))
    lost[excused] = 0
    return Spans(**vars(spans), lost=lost, gil=gil, backlog=backlog)


def _as_counted(devices: Sequence[Device]) -> Sequence[Device]:
    """A recording's devices count as one: parts of a model take turns, which is not the host's doing."""
    if len(devices) == 1 or devices[0].shows_gaps:
        return devices
    work, known_until = DeviceWork.join(each.work for each in devices), min(each.known_until for each in devices)
    return [dataclasses.replace(devices[0], work=work, known_until=known_until)]


def lost_on(device: Device, spans: HostTime) -> Floats:
    """Its idle time, and the communication that no compute overlaps. In a recording, such copies too."""
    lost = _idle_in(spans, device.work, device.shows_gaps)
    if not device.shows_gaps and not len(device.samples):
        lost *= ~is_among(spans.category, MODEL_CATEGORIES)
    if len(device.unrecorded):
        lost = (lost - overlap(spans, device.unrecorded)).clip(min=0)
    lost += exposed(device, spans, WorkKind.COMMUNICATION)
    if not device.shows_gaps:
        lost += exposed(device, spans, WorkKind.COPY)
    lost[spans.start >= device.known_until] = 0
    return lost


def exposed(device: Device, spans: HostTime, kind: int) -> Floats:
    """Work of this kind that no compute overlaps. It is charged to the span that queued it, and may be longer."""
    work = device.work
    if not len(rows := work[work.kind == kind]):
        return np.zeros(len(spans))
    # Rows of different streams overlap, and some were queued before the loop or by another thread.
    rows = rows.sorted_by(rows.start)
    start = np.maximum(rows.start, np.append(-np.inf, np.maximum.accumulate(rows.end)[:-1]))
    own = clipped(Intervals(start, np.maximum(start, rows.end)), spans.start[0], spans.end[-1])
    calls = spans_in(spans, Category.peers if kind == WorkKind.COMMUNICATION else Category.transfer)
    calls = calls if len(calls) else np.arange(len(spans))
    span = calls[(count_before(spans.start[calls], rows.queued) - 1).clip(min=0)]
    alone = _idle_in(own, work[work.kind == WorkKind.COMPUTE], device.shows_gaps)
    return sum_by(span, alone.clip(min=0), len(spans))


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


def _idle_in(intervals: Intervals, work: DeviceWork, once_queued: bool) -> Floats:
    """The seconds of each interval in which none of `work` ran. A kernel counts only once its launch has returned."""
    busy = Intervals(*(np.maximum(each, work.queued) if once_queued else each for each in (work.start, work.end)))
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
