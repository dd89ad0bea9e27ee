"""A process's devices: their work, the calls that waited for them, and where their record cannot be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from unstall.sources.traces.events import Events, Trace, is_runtime
from unstall.sources.traces.names import Direction, Role, shown
from unstall.sources.traces.processes import numbered
from unstall.timeline.arrays import count_before, count_by, is_among, take
from unstall.timeline.codes import SAME_INSTANT_S, WorkKind
from unstall.timeline.device import Copies, Device, DeviceWork, Syncs
from unstall.timeline.facts import DeviceInfo
from unstall.timeline.intervals import outside, overlap, union
from unstall.timeline.table import Array, Floats, Integers, Intervals
from unstall.timeline.traced import CallKind, HostCalls, KernelKind, Kernels

BEFORE_THE_TRACE = -1e-6
# A step with no device events and at least this share of the usual number of operators has lost them.
_FULL_STEP_SHARE = 0.5


def work_of(trace: Trace, events: Events, calls: HostCalls, call: Integers, correlation: Array) -> DeviceWork:
    """`call` is the launch of each event, and `correlation` is that of each call."""
    guess = _launch_times(events, calls, correlation)
    # Work often begins before its call returns, and the two clocks may disagree a little.
    queued = np.minimum(np.where(call >= 0, take(calls.end, call, 0), guess), events.start)
    launched = np.minimum(take(calls.start, call, np.inf), queued)
    kind = np.full(len(events), WorkKind.COMPUTE, np.uint8)
    kind[trace.meanings.computes[events.label] == int(KernelKind.communication)] = WorkKind.COMMUNICATION
    kind[trace.roles(events) == int(Role.MEMORY)] = WorkKind.COPY
    return DeviceWork(events.start, events.end, kind, launched, queued)


def _launch_times(events: Events, calls: HostCalls, correlation: Array) -> Floats:
    """For work whose launch is missing. Correlations count up, so it came just after the call with the one before."""
    known = np.flatnonzero(correlation >= 0)
    known = known[np.argsort(correlation[known], kind="stable")]
    times = take(calls.end[known], count_before(correlation[known], events.correlation) - 1, BEFORE_THE_TRACE)
    return np.where((events.correlation >= 0) & (len(known) > 0), times, events.start)


def kernels_of(trace: Trace, events: Events, calls: HostCalls, call: Integers) -> Kernels:
    meanings, stream = trace.meanings[events.label], numbered(lane.tid for lane in trace.lanes)
    for number, lane in enumerate(trace.lanes):
        stream[number] = _number(lane.stream, _number(lane.tid, stream[number]))
    # A convolution or an attention is often run by kernels that are named for a matrix product, or for nothing.
    is_telling = is_among(calls.computes, (KernelKind.convolution, KernelKind.attention, KernelKind.matrix))
    of_operator = take(calls.computes, take(calls.innermost(is_telling), call, -1), KernelKind.other)
    is_vague = is_among(meanings.computes, (KernelKind.other, KernelKind.matrix)) & (of_operator != 0)
    computes = np.where(is_vague, of_operator, meanings.computes)
    return Kernels(
        events.label,
        stream[events.lane],
        call,
        computes,
        meanings.is_full_fp32,
        meanings.direction > 0,
        meanings.is_multi_tensor,
    )


def devices_of(
    trace: Trace, events: Events, work: DeviceWork, kernels: Kernels, calls: HostCalls, steps: Intervals
) -> list[Device]:
    keys = [_number(lane.device, _number(lane.pid, -1)) for lane in trace.lanes]
    index, order = np.array(keys)[events.lane], np.argsort(work.queued, kind="stable")
    doubtful, unrecorded = _doubtful(work, kernels, calls), _unrecorded(work, calls, steps)
    is_rocm = any(trace.names[name].startswith("hip") for name in np.unique(calls.name[is_runtime(calls.kind)]))
    devices = []
    for number in np.unique(index).tolist():
        own, facts = order[index[order] == number], _properties(trace.header, number)
        model = shown(facts["name"].encode(errors="replace").decode()) if isinstance(facts.get("name"), str) else None
        memory, major = (_number(facts.get(key), -1) for key in ("totalGlobalMem", "computeMajor"))
        major = _number(facts.get("major"), major)
        name = "rocm" if is_rocm or "AMD" in (model or "") else "cuda"
        # In a cut file, a gap beside a missing event is not merely doubtful.
        gaps = outside(union(work[own]), 0, work.end.max()) if trace.is_cut else Intervals.of()
        devices.append(
            Device(
                DeviceInfo(name, number if number >= 0 else None, model, memory=memory if memory > 0 else None),
                work[own],
                shows_gaps=True,
                kernels=kernels[own],
                doubtful=doubtful,
                unrecorded=union(unrecorded, gaps[overlap(gaps, doubtful) > 0]),
                compute_capability=major if major > 0 and name == "cuda" else None,
            )
        )
    return devices


def _number(value: object, otherwise: int) -> int:
    return value if isinstance(value, int) and 0 <= value < 1 << 62 else otherwise


def listed_devices(header: dict[str, Any]) -> list[dict[str, Any]]:
    listed = header.get("deviceProperties") or header.get("computeProperties")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _properties(header: dict[str, Any], index: int) -> dict[str, Any]:
    """ROCm numbers devices differently here and in the events, which does not matter if all are of one model."""
    listed = listed_devices(header)
    if listed and all(each.get("name") == listed[0].get("name") for each in listed):
        return listed[0]
    return next((each for each in listed if each.get("id") == index), {})


def _doubtful(work: DeviceWork, kernels: Kernels, calls: HostCalls) -> Intervals:
    """Just before work with no launch, and from a launch with no work until later work began."""
    unlinked = work.start[(kernels.call < 0) & (work.queued > BEFORE_THE_TRACE)]
    has_work = calls.outermost(is_runtime(calls.kind))  # a runtime call may launch through a driver call
    is_answered = count_by(take(has_work, kernels.call, -1), len(calls)) > 0
    lost = calls.end[(calls.kind == int(CallKind.LAUNCH)) & ~take(is_answered, has_work, True)]
    order = np.argsort(work.queued, kind="stable")
    until = take(
        work.start[order],
        count_before(work.queued[order], lost),
        max(work.end.max(initial=0), calls.end.max(initial=0)),
    )
    return union(Intervals(unlinked - SAME_INSTANT_S, unlinked), Intervals(lost, until))


def _unrecorded(work: DeviceWork, calls: HostCalls, steps: Intervals) -> Intervals:
    """Once its buffer is full, the profiler drops the device's events and keeps the host's."""

    def count_in_steps(instants: Array) -> Array:
        instants = np.sort(instants)
        return count_before(instants, steps.end) - count_before(instants, steps.start)

    is_empty = (count_in_steps(work.launched) == 0) & (overlap(steps, union(work)) == 0)
    operators = count_in_steps(calls.start[is_among(calls.kind, (CallKind.OPERATOR, CallKind.LAUNCH))])
    usual = np.median(operators[~is_empty]) if not is_empty.all() else 0
    return steps[is_empty & (operators > 0) & (operators >= _FULL_STEP_SHARE * usual)]


def blocking_calls(trace: Trace, events: Events, calls: HostCalls, call: Integers) -> tuple[Syncs, Copies]:
    """torch makes a blocking copy from an asynchronous one and a sync, which count as one call here."""
    is_transfer = (trace.meanings.direction[events.label] > 0) & (call >= 0)
    rows, first = np.unique(call[is_transfer], return_index=True)
    moved = events[is_transfer][first]
    memory, runtime = trace.meanings[moved.label], np.flatnonzero(is_runtime(calls.kind))
    is_sync = calls.kind == int(CallKind.SYNC)
    runtime = runtime[is_among(calls.kind[runtime], (CallKind.LAUNCH, CallKind.COPY, CallKind.SYNC))]
    following = take(runtime, count_before(runtime, rows, or_at=True), -1)
    parent = calls.parent[rows]
    waits = take(is_sync, following, False) & (calls.parent[following] == parent)
    waits &= take(calls.kind, parent, CallKind.FUNCTION) == int(CallKind.OPERATOR)
    is_sync[following[waits]] = False
    end = np.where(waits, calls.end[following], calls.end[rows])
    blocks = waits | ~trace.meanings.is_async[calls.name[rows]]
    transfers = Syncs(calls.start[rows], end, calls.thread[rows], calls.stack[rows])
    copies = Copies.of(
        **vars(transfers), nbytes=moved.nbytes, pinned=memory.is_pinned, non_blocking=~blocks, on_model_stream=True
    )
    to_host = memory.direction == int(Direction.TO_HOST)
    plain = Syncs(calls.start, calls.end, calls.thread, calls.stack)[is_sync]
    syncs = Syncs.join([plain, transfers[to_host & (blocks | memory.is_pageable)]])
    return syncs.sorted_by(syncs.start), copies[~to_host].sorted_by(copies.start[~to_host])
