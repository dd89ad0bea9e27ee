"""Which of the host's operators, modules and functions ran while the device had nothing queued."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.timeline.arrays import count_before, is_among, sum_by, take
from unstall.timeline.codes import Category
from unstall.timeline.device import Device
from unstall.timeline.intervals import contains, overlap, union, without
from unstall.timeline.stacks import NO_STACK
from unstall.timeline.table import Codes, Flags, Floats, Integers, Intervals
from unstall.timeline.traced import CallKind, Traced

# Even under the profiler the host takes well under a millisecond for each operator, so this is dozens of them.
PAUSE_S = 0.02
_NAMES_LISTED = 3


@dataclass(frozen=True, eq=False)
class _Pieces(Intervals):
    """Stretches of one call's own time within one category, in which the device idled for the host."""

    call: Integers
    category: Codes
    idle: Floats


# A report asks for each category and each cause in turn.
_KNOWN_PIECES: WeakKeyDictionary[Rank, _Pieces] = WeakKeyDictionary()


def idle_in_calls(rank: Rank, *categories: int, within: Intervals | None = None) -> Floats:
    """For each call of a trace, the idle time that was the host's doing, without that of the calls inside it.

    With categories, only the time in those counts. While a backward thread is in a call, the time is that call's.
    """
    if (traced := rank.timeline.traced) is None:
        return np.zeros(0)
    if rank not in _KNOWN_PIECES:
        _KNOWN_PIECES[rank] = _Pieces.join(_pieces(rank, traced))
    pieces = _KNOWN_PIECES[rank]
    if categories:
        pieces = pieces[is_among(pieces.category, categories)]
    idle = pieces.idle if within is None else np.minimum(pieces.idle, overlap(pieces, within))
    return sum_by(pieces.call, idle, len(traced.calls))


def _pieces(rank: Rank, traced: Traced) -> Iterator[_Pieces]:
    calls, spans, devices = traced.calls, rank.spans, rank.timeline.devices
    each = [gaps_of(device, rank.start, rank.end).host for device in devices] or [union(spans[spans.lost > 0])]
    for thread in reversed(traced.training_threads):
        rows = np.flatnonzero((calls.thread == thread) & (calls.end > calls.start))
        # A call's start begins its own time, and its end begins more of its caller's. Inner calls end first.
        times, owner = np.append(calls.end[rows[::-1]], calls.start[rows]), np.append(calls.parent[rows[::-1]], rows)
        order = np.argsort(times, kind="stable")
        edges = np.unique(np.concatenate([times, spans.start, [rank.end]]).clip(rank.start, rank.end))
        parts = Intervals(edges[:-1], edges[1:])
        call = take(owner[order], count_before(times[order], parts.start, or_at=True) - 1, -1)
        parts, call = parts[call >= 0], call[call >= 0]
        idle = np.mean([overlap(parts, gaps) for gaps in each], axis=0)
        category = spans.category[count_before(spans.start, parts.start, or_at=True) - 1]
        yield _Pieces(parts.start, parts.end, call, category, idle)[idle > 0]
        each = [without(gaps, union(Intervals(calls.start[rows], calls.end[rows]))) for gaps in each]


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


def launch_profile(rank: Rank, device: Device, chosen: Flags) -> Profile:
    """The device's time in these rows of its work, by the stack that launched each."""
    assert rank.timeline.traced is not None and device.kernels is not None
    stacks = take(rank.timeline.traced.calls.stack, device.kernels.call[chosen], NO_STACK)
    return rank.stacks.at_calls(stacks, device.work.seconds[chosen])


def work_profile(rank: Rank, kind: int) -> Profile:
    """The same for one kind of work, on all of a trace's devices."""
    return Profile(launch_profile(rank, device, device.work.kind == kind) for device in rank.timeline.devices)
