"""Where a device's time went: in all, and step by step. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.host_time import by_category, named
from unstall.analysis.loop.idle import exposed, gaps_of, lost_on
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, take
from unstall.timeline.codes import WorkKind
from unstall.timeline.device import Device
from unstall.timeline.intervals import overlap, union
from unstall.timeline.table import Floats, Intervals, Table


@dataclass(frozen=True, kw_only=True)
class DeviceTime:
    """Compute, the two exposed times, `idle_s` and `unrecorded_s` add up to the loop. None is unknown."""

    idle_share: float | None = None  # of the time that was recorded; a communication kernel counts as busy
    compute_s: float | None = None
    exposed_communication_s: float | None = None  # that no compute overlaps
    exposed_copy_s: float | None = None  # that neither overlaps
    idle_s: float | None = None
    # These three add up to `idle_s`. Only a trace can tell the last two.
    idle_by_host: dict[str, float] | None = None  # with nothing queued, by what the host was doing
    idle_queued_s: float | None = None  # before work that had been launched already
    idle_unknown_s: float | None = None  # where events may be missing
    unrecorded_s: float | None = None  # whose device events were dropped or cut off
    earlier_work_s: float | None = None  # at the loop's start, spent on work that was launched before it


@dataclass(frozen=True, eq=False)
class Occupancy(Table):
    """The seconds of each of some intervals."""

    compute: Floats
    communication: Floats  # exposed, as is `copy`
    copy: Floats


def occupancy(device: Device, intervals: Intervals) -> Occupancy:
    work = device.work
    compute, with_communication, busy = (
        overlap(intervals, union(work[is_counted]))
        for is_counted in (work.kind == WorkKind.COMPUTE, work.kind != WorkKind.COPY, slice(None))
    )
    return Occupancy(compute, (with_communication - compute).clip(min=0), (busy - with_communication).clip(min=0))


def device_time(rank: Rank, device: Device | None) -> DeviceTime:
    """`device` is None on the CPU."""
    if not rank.is_timed:
        return DeviceTime()
    if device is not None and device.shows_gaps:
        return _from_kernels(rank, device)
    idle, communication, copy = rank.lost, 0.0, 0.0
    if device is not None:
        spans = rank.spans
        lost = spans.lost if len(rank.timeline.devices) == 1 else lost_on(device, spans)
        held_up = [np.minimum(exposed(device, spans, kind), lost) for kind in (WorkKind.COMMUNICATION, WorkKind.COPY)]
        idle = by_category(spans.category, (lost - sum(held_up)).clip(min=0))
        communication, copy = (float(each.sum()) for each in held_up)
    idle_s = float(idle.sum())
    compute = max(0.0, rank.loop_s - idle_s - communication - copy)
    return DeviceTime(
        idle_share=idle_s / rank.loop_s,
        compute_s=compute,
        exposed_communication_s=communication,
        exposed_copy_s=copy,
        idle_s=idle_s,
        idle_by_host=named(idle),
    )


def _from_kernels(rank: Rank, device: Device) -> DeviceTime:
    loop, gaps = Intervals.of(start=rank.start, end=rank.end), gaps_of(device, rank.start, rank.end)
    busy, unrecorded = occupancy(device, loop), float(overlap(loop, device.unrecorded)[0])
    host, queued, unknown = (float(part.seconds.sum()) for part in (gaps.host, gaps.queued, gaps.unknown))
    idle = host + queued + unknown
    return DeviceTime(
        idle_share=min(1.0, idle / (rank.loop_s - unrecorded)) if rank.loop_s > unrecorded else None,
        compute_s=float(busy.compute[0]),
        exposed_communication_s=float(busy.communication[0]),
        exposed_copy_s=float(busy.copy[0]),
        idle_s=idle,
        idle_by_host=named(by_category(rank.spans.category, overlap(rank.spans, gaps.host))),
        idle_queued_s=queued,
        idle_unknown_s=unknown,
        unrecorded_s=unrecorded,
        earlier_work_s=float(device_steps(rank, device).start.min(initial=rank.end)) - rank.start,
    )


def device_steps(rank: Rank, device: Device) -> Intervals:
    """Each step lasts until the device has done what it launched. The first begins once earlier work is done."""
    edges = np.append(rank.start, rank.steps.end)
    work = device.work.sorted_by(device.work.launched)
    launched = count_before(work.launched, edges)
    if rank.timeline.traced and not rank.timeline.traced.has_step_marks:
        launched[0] = 0  # the loop begins with the first kernel, and so after its launch
    edges = np.maximum(edges, take(np.maximum.accumulate(work.end), launched - 1, -np.inf)).clip(max=rank.end)
    return Intervals(edges[:-1], edges[1:])
