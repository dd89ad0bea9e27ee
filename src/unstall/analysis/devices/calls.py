"""Which of the host's operators, modules and functions ran while the device had nothing queued."""

from __future__ import annotations

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.timeline.arrays import sum_by
from unstall.timeline.intervals import outside, overlap, union, without
from unstall.timeline.table import Floats, Intervals


def idle_in_calls(rank: Rank, *categories: int) -> Floats:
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
        if categories:
            left = without(left, outside(rank.spans[spans_in(rank.spans, *categories)], rank.start, rank.end))
        for thread in reversed(traced.training_threads):
            is_own = calls.thread == thread
            own = Intervals(calls.start, calls.end)[is_own]
            seconds[is_own] += overlap(own, left) / len(each)
            left = without(left, union(own))
    return (seconds - sum_by(calls.parent, seconds, len(calls))).clip(min=0)


def idle_profile(rank: Rank, *categories: int) -> Profile:
    """The same by stack. Time outside every call is left out."""
    if (traced := rank.timeline.traced) is None:
        return Profile()
    seconds = idle_in_calls(rank, *categories)
    return rank.stacks.at_calls(traced.calls.stack[seconds > 0], seconds[seconds > 0])
