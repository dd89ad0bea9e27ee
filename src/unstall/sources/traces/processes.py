"""Splits a file's events by training process, since one file may hold several ranks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np

from unstall.sources.traces.events import Trace, is_runtime, is_work
from unstall.timeline.arrays import count_before, count_by, take
from unstall.timeline.table import Array, Integers
from unstall.timeline.traced import CallKind

# If one process launched less than this of a device's work, several ranks gave their devices the same number.
_SOLE_USER_SHARE = 0.75


Rows = Integers | slice


def numbered(keys: Iterable[Hashable]) -> Integers:
    """Equal keys get equal numbers, from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)


def is_ranked(trace: Trace) -> bool:
    """Whether the tool that merged it gave every event its rank."""
    return all(isinstance(lane.rank, int) and lane.rank >= 0 for lane in trace.lanes)


def rows_by_process(trace: Trace) -> list[Rows]:
    """The events of each process that launched work; if none did, of each that ran operators."""
    events, roles = trace.events, trace.roles(trace.events)
    if is_ranked(trace):
        owner = numbered(lane.rank for lane in trace.lanes)[events.lane]
        return [np.flatnonzero(owner == number) for number in np.flatnonzero(np.bincount(owner))]
    owner, on_device = numbered(lane.pid for lane in trace.lanes)[events.lane], is_work(roles)
    for is_sign in (is_runtime(roles), roles == int(CallKind.OPERATOR), ~on_device, on_device):
        if len(processes := np.flatnonzero(np.bincount(owner[is_sign]))):
            break
    if len(processes) == 1 or on_device.all():
        is_own = on_device | (owner == processes[0])
        return [slice(None) if is_own.all() else np.flatnonzero(is_own)]
    work = np.flatnonzero(on_device)
    device = owner[work]
    launcher = take(owner, launches_of(events.correlation, np.flatnonzero(is_runtime(roles)), work), -1)
    for number in np.unique(device):
        own = launcher[device == number]
        votes = count_by(own, int(processes.max()) + 1)
        usual = votes.argmax() if votes.any() else processes[0]
        is_shared = votes.max() < _SOLE_USER_SHARE * votes.sum()
        owner[work[device == number]] = np.where(is_shared & (own >= 0), own, usual)
    return [np.flatnonzero(owner == number) for number in processes]


def launches_of(correlation: Array, calls: Array, work: Array) -> Integers:
    """For each row of `work`, the one of `calls` with its correlation, or -1. Of several, the closest in the file."""
    calls = calls[correlation[calls] >= 0]
    known, place = np.unique(correlation[calls], return_inverse=True)
    keys = np.sort(place * len(correlation) + calls)
    after = count_before(keys, count_before(known, correlation[work]) * len(correlation) + work)
    candidates = np.stack([take(keys % len(correlation), after - back, -1) for back in (1, 0)])
    fits = (candidates >= 0) & (correlation[candidates] == correlation[work])
    closest = np.where(fits, np.abs(candidates - work), np.inf).argmin(axis=0)
    return np.where(fits.any(axis=0), candidates[closest, np.arange(len(work))], -1)
