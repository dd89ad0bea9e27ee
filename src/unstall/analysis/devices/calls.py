"""Which of the host's operators, modules and functions ran while the device had nothing queued."""

from __future__ import annotations

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.timeline.arrays import sum_by, take
from unstall.timeline.codes import Category
from unstall.timeline.device import Device
from unstall.timeline.intervals import contains, outside, overlap, union, without
from unstall.timeline.table import Flags, Floats, Intervals
from unstall.timeline.traced import CallKind

# Even under the profiler the host takes well under a millisecond for each operator, so this is dozens of them.
PAUSE_S = 0.02
_NAMES_LISTED = 3


def idle_in_calls(rank: Rank, *categories: int, within: Intervals | None = None) -> Floats:
    """For each call of a trace, the idle time that was the host's doing, without that of the calls inside it.

    With categories, only the time in those counts. While a backward thread is in a call, the time is that call's.
    """
    if (traced := rank.timeline.traced) is None:
        return np.zeros(0)
    calls, devices = traced.calls, rank.timeline.devices
    each = [gaps_of(device, rank.start, rank.end).host for device in devices] or [rank.spans[rank.spans.lost > 0]]
    seconds = np.zeros(len(calls))
    for gaps in each:
        left = Intervals(gaps.start, gaps.end)
        if within is not None:
            left = without(left, outside(within, rank.start, rank.end))
        if categories:
            left = without(left, outside(rank.spans[spans_in(rank.spans, *categories)], rank.start, rank.end))
        for thread in reversed(traced.training_threads):
            is_own = calls.thread == thread
            own = Intervals(calls.start, calls.end)[is_own]
            seconds[is_own] += overlap(own, left) / len(each)
            left = without(left, union(own))
    return (seconds - sum_by(calls.parent, seconds, len(calls))).clip(min=0)


def idle_profile(rank: Rank, *categories: int, within: Intervals | None = None) -> Profile:
    """The same by stack. Time outside every call is left out."""
    if (traced := rank.timeline.traced) is None:
        return Profile()
    seconds = idle_in_calls(rank, *categories, within=within)
    return rank.stacks.at_calls(traced.calls.stack[seconds > 0], seconds[seconds > 0])


def idlest_names(rank: Rank, *categories: int) -> dict[CallKind, list[str]]:
    """The outermost operators and the innermost modules with the most idle time in them, the worst first."""
    if (traced := rank.timeline.traced) is None:
        return {}
    calls, seconds, found = traced.calls, idle_in_calls(rank, *categories), {}
    for kind, around in ((CallKind.OPERATOR, calls.outermost), (CallKind.MODULE, calls.innermost)):
        totals = sum_by(take(calls.name, around(calls.kind == int(kind)), -1), seconds, len(traced.names))
        found[kind] = [traced.names[row] for row in np.argsort(-totals)[:_NAMES_LISTED] if totals[row] > 0]
    return found


def pauses(rank: Rank) -> Intervals:
    """The host's gaps that are too long to be the cost of launching: it was blocked, or busy with something else."""
    gaps = union(*(gaps_of(device, rank.start, rank.end).host for device in rank.timeline.devices))
    gaps = without(gaps, rank.spans[spans_in(rank.spans, Category.input, Category.compile, Category.checkpoint)])
    return gaps[gaps.seconds >= PAUSE_S]


def launched_in(rank: Rank, device: Device, activity: int) -> Flags:
    """For each row of the device's work."""
    return contains(rank.spans[rank.spans.activity == activity], device.work.launched)
