"""Replays a trace's launches with a cause removed.

The host works through its own time and queues work. The device runs that work in turn, and each blocking call holds
the host until the device has caught up. So removing one wait gains only until something else sets the pace.
Streams are taken as one queue, in which work counts only for the time that nothing earlier overlapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, ratio, take
from unstall.timeline.device import Copies, Syncs
from unstall.timeline.intervals import clipped, contains, outside, overlap, union, without
from unstall.timeline.table import Array, Floats, Intervals
from unstall.timeline.traced import CallKind

# A launch takes about 10 microseconds. One that takes this long while the device works has found the queue full.
_BLOCKED_LAUNCH_S = 500e-6


@dataclass(frozen=True, eq=False)
class Edit:
    host: Sequence[tuple[Intervals, float]] = ()  # sets of the host's time, each with the share of it that is saved
    unblocked: Intervals = field(default_factory=Intervals.of)  # calls that no longer wait for the device
    device: Array | float = 1.0  # what is left of the time of each row of the device's work

    def __add__(self, other: Edit) -> Edit:
        return Edit([*self.host, *other.host], union(self.unblocked, other.unblocked), self.device * other.device)


class LaunchReplay:
    """For a rank of a trace that has a device. Of several devices, it follows the busiest."""

    def __init__(self, rank: Rank) -> None:
        traced, devices = rank.timeline.traced, rank.timeline.devices
        assert traced is not None
        self._rank, self.device = rank, max(devices, key=lambda each: each.work.seconds.sum())
        work = self.device.work
        # A gap that is not the host's doing stays as it is, like work.
        occupied = outside(gaps_of(self.device, rank.start, rank.end).host, rank.start, rank.end)
        by_start = np.argsort(work.start, kind="stable")
        reach = np.maximum.accumulate(work.end[by_start])
        self._seconds = np.empty(len(work))
        self._seconds[by_start] = overlap(Intervals(np.append(rank.start, reach[:-1]), reach), occupied)

        calls, copies = traced.calls, Copies.join(each.copies for each in devices)
        blocking = Syncs.join(each.syncs for each in devices), copies[~(copies.non_blocking & copies.pinned)]
        slow = calls[(calls.kind == int(CallKind.LAUNCH)) & (calls.seconds > _BLOCKED_LAUNCH_S)]
        slow = slow[overlap(slow, occupied) > _BLOCKED_LAUNCH_S]
        slow = slow[contains(occupied, slow.end)]
        own = (rows[np.isin(rows.thread, traced.training_threads)] for rows in (*blocking, slow))
        waits = self._waits = union(clipped(union(*own), rank.start, rank.end))
        self._blocked = without(waits, outside(occupied, rank.start, rank.end))
        self._queued_by = count_before(work.queued, waits.end, or_at=True)
        # What a wait did not wait for, such as another stream's work; and how long it outlasted the device's.
        queued_s = np.append(0, np.cumsum(self._seconds))[self._queued_by]
        self._ahead = (queued_s - self._so_far(waits.end, occupied)).clip(min=0)
        done = take(occupied.end, count_before(occupied.start, waits.end) - 1, -np.inf)
        self._tail = (waits.end - np.maximum(done, waits.start)).clip(min=0)
        self._host_end = float(traced.steps.end.max(initial=rank.start) if traced.has_step_marks else work.queued[-1])
        self._recorded_s = max(self._play(Edit()), 1e-9)

    def saving(self, edit: Edit) -> float:
        """In seconds of the real loop. It is negative for an edit that slows the device."""
        return self._rank.loop_s * (1 - self._play(edit) / self._recorded_s)

    def _so_far(self, instants: Array, covered: Intervals) -> Floats:
        return overlap(Intervals(np.full(len(instants), self._rank.start), instants), covered)

    def _host_clock(self, instants: Array, edit: Edit) -> Floats:
        """The host's own time up to each instant, without its waits for the device."""
        instants = instants.clip(self._rank.start, self._rank.end)
        seconds, counted = instants - self._rank.start - self._so_far(instants, self._blocked), self._blocked
        for rows, share in edit.host:
            seconds -= share * self._so_far(instants, without(rows, counted))
            counted = union(counted, rows)
        return seconds

    def _play(self, edit: Edit) -> float:
        stays = overlap(self._waits, edit.unblocked) < self._waits.seconds / 2
        waits, queued_by, count = self._waits[stays], self._queued_by[stays], len(self._seconds)
        clock = self._host_clock(np.concatenate([self.device.work.queued, waits.end, [self._host_end]]), edit)
        recorded, total = (np.append(0, np.cumsum(each)) for each in (self._seconds, self._seconds * edit.device))
        ahead = self._ahead[stays] * ratio(total[queued_by], recorded[queued_by])
        # The device ends its first n pieces of work after their total time, plus the most by which any launch was late.
        bounds = np.r_[0, queued_by, count]
        latest = np.maximum.reduceat(np.append(clock[:count] - total[:-1], -np.inf), bounds[:-1])
        latest[np.diff(bounds) == 0] = -np.inf
        needed = total[queued_by] - ahead + self._tail[stays] - clock[count:-1]
        waited = idle = 0.0
        for late, wait in zip(latest.tolist(), [*needed.tolist(), -np.inf], strict=True):
            idle = max(idle, late + waited)
            waited = max(waited, idle + wait)
        return float(max(total[-1] + idle, clock[-1] + waited))
