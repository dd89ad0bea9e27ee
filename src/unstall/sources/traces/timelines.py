"""Builds the timeline of one process of a trace."""

from __future__ import annotations

import dataclasses

import numpy as np

from unstall.sources.traces.calls import calls_of
from unstall.sources.traces.device import blocking_calls, devices_of, kernels_of, listed_devices, work_of
from unstall.sources.traces.events import Events, Trace, is_runtime, is_work
from unstall.sources.traces.names import Role, shows_ddp
from unstall.sources.traces.phases import phases_of, spans_of, step_times, training_threads
from unstall.sources.traces.processes import Rows, launches_of, numbered
from unstall.timeline.arrays import count_before, is_among, take
from unstall.timeline.codes import Activity, WorkKind
from unstall.timeline.device import DeviceWork
from unstall.timeline.facts import DeviceInfo, Placement
from unstall.timeline.intervals import clipped, union
from unstall.timeline.model import CPU, Data, HostSpans, StepStarts, Timeline
from unstall.timeline.process import Process
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Integers, Intervals
from unstall.timeline.traced import CallKind, HostCalls, LoaderWaits, Traced

_NEVER_KNOWN = frozenset({Data.STACKS, Data.FETCHES, Data.COLLECTIONS})


@dataclasses.dataclass(frozen=True, eq=False)
class _Linked:
    """A process's events, with the device's tied to the host's."""

    calls: HostCalls
    stacks: list[Stack]
    threads: list[int]  # that train
    marks: Intervals  # of steps
    ran: Events  # on a device
    work: DeviceWork  # a row for each of those
    call: Integers  # that launched each


def _linked(trace: Trace, events: Events) -> _Linked:
    roles = trace.roles(events)
    thread = numbered((lane.pid, lane.tid) for lane in trace.lanes).astype(np.int32)[events.lane]
    is_step, on_device = roles == int(Role.STEP), is_work(roles)
    calls, rows, stacks = calls_of(trace, events, thread, np.flatnonzero(~is_step & ~on_device))
    call_of_event = np.full(len(events), -1, np.int32)
    call_of_event[rows] = np.arange(len(calls))
    launches = launches_of(events.correlation, np.flatnonzero(is_runtime(roles)), np.flatnonzero(on_device))
    ran, call = events[on_device], take(call_of_event, launches, -1)
    work = work_of(trace, ran, calls, call, events.correlation[rows])
    threads = training_threads(calls, trace.meanings, thread[is_step])
    return _Linked(calls, stacks, threads, union(events[is_step & (thread == threads[0])]), ran, work, call)


def _before_the_cut(linked: _Linked) -> _Linked:
    """The host's events come first in a file, and then the device's, by the thread that launched them.

    So the device's work is whole only until some training thread runs an operator after its last known launch.
    """
    calls, until = linked.calls, np.inf
    launches = calls[linked.call[linked.call >= 0]]
    for thread in linked.threads:
        last = launches.end.max(initial=-np.inf, where=launches.thread == thread)
        is_later = (calls.thread == thread) & (calls.kind == int(CallKind.OPERATOR)) & (calls.start > last)
        until = calls.start.min(initial=until, where=is_later)
    is_kept = linked.work.queued <= until
    if len(linked.marks) and not np.any(is_kept & (linked.work.end > linked.marks.start[0])):
        is_kept[:] = False
    return dataclasses.replace(linked, ran=linked.ran[is_kept], work=linked.work[is_kept], call=linked.call[is_kept])


def timeline_of(trace: Trace, rows: Rows, process: Process, placement: Placement) -> Timeline:
    linked = _linked(trace, trace.events[rows])
    if trace.is_cut:
        linked = _before_the_cut(linked)
    calls, threads, marks, work = linked.calls, linked.threads, linked.marks, linked.work
    ran, call = linked.ran, linked.call
    window = _window(marks, work, calls, is_cut=trace.is_cut)
    if window[1] <= window[0]:
        return Timeline(HostSpans.of(), [process], placement=placement)
    phases = phases_of(calls, trace.meanings, threads, marks)
    steps = _steps(marks, phases[Activity.UPDATE], calls, window)

    devices = devices_of(trace, ran, work, kernels_of(trace, ran, calls, call), calls, steps)
    syncs, copies = blocking_calls(trace, ran, calls, call)
    # The training thread waits for its backward threads, so their calls count as its own.
    syncs = syncs.replace(thread=np.where(np.isin(syncs.thread, threads), threads[0], syncs.thread))
    copies = copies.replace(thread=np.where(np.isin(copies.thread, threads), threads[0], copies.thread))
    if devices:
        devices[0] = dataclasses.replace(devices[0], syncs=syncs, copies=copies)
    collectives = calls[call[(work.kind == WorkKind.COMMUNICATION) & (call >= 0)]]
    phases[Activity.COLLECTIVE] = union(phases[Activity.COLLECTIVE], collectives[np.isin(collectives.thread, threads)])
    phases[Activity.SYNC] = union(syncs[syncs.thread == threads[0]])
    phases[Activity.TRANSFER] = union(copies[copies.thread == threads[0]])
    spans = spans_of(phases, window)

    info = devices[0].info if devices else DeviceInfo(CPU.name, is_timed=not _may_have_used_a_gpu(trace, calls))
    has_operators = bool(np.any(calls.kind == int(CallKind.OPERATOR)))
    unknown = {
        Data.DEVICE_TIME: not info.is_timed,
        Data.SYNCS: info != CPU and not is_runtime(calls.kind).any(),
        Data.LOADER_CALLS: not has_operators,
        Data.COMPILES: not has_operators,
    }
    return Timeline(
        spans,
        [process],
        threads[0],
        placement,
        data_parallel_group=0,
        steps=StepStarts.of(time=step_times(steps, spans), evaluating=has_operators),
        device_info=info,
        devices=devices,
        stacks=linked.stacks,
        unknown=_NEVER_KNOWN | {data for data, is_unknown in unknown.items() if is_unknown},
        traced=Traced(
            window,
            steps,
            len(marks) > 0,
            calls,
            trace.names,
            threads,
            _next_calls(trace, calls, threads[0], window),
            shows_ddp(trace.names),
        ),
    )


def _window(marks: Intervals, work: DeviceWork, calls: HostCalls, *, is_cut: bool) -> tuple[float, float]:
    """The steps, and the device work that they launched. With no steps, all the device's work, or else the host's."""
    if len(marks):
        start, end = marks.start[0], marks.end[-1]
        end = work.end.max(initial=end, where=work.launched <= end)
        # What follows the last work of a cut file is missing, and is not idle time.
        return float(start), float(min(end, work.end.max()) if is_cut and len(work) else end)
    operators = calls[calls.kind == int(CallKind.OPERATOR)]
    rows: Intervals = work if len(work) else operators if len(operators) else calls
    return float(rows.start.min(initial=np.inf)), float(rows.end.max(initial=-np.inf))


def _steps(marks: Intervals, updates: Intervals, calls: HostCalls, window: tuple[float, float]) -> Intervals:
    if len(marks):
        # The profiler opens one more step as it stops.
        began = calls.start[is_among(calls.kind, (CallKind.OPERATOR, CallKind.LAUNCH))]
        is_last_empty = len(marks) > 1 and not np.any((began >= marks.start[-1]) & (began < marks.end[-1]))
        ends = (marks[:-1] if is_last_empty and len(began) else marks).end
    else:
        ends = updates.end[count_before(updates.end, np.array(window[:1]), or_at=True)[0] :]
    edges = np.append(window[0], ends if len(ends) else window[1])
    steps = clipped(Intervals(edges[:-1], edges[1:]), *window)
    return steps[steps.end > steps.start]


def _next_calls(trace: Trace, calls: HostCalls, thread: int, window: tuple[float, float]) -> LoaderWaits:
    is_next = (trace.meanings.activity[calls.name] == Activity.NEXT) & (calls.thread == thread)
    own = calls[
        (calls.outermost(is_next) == np.arange(len(calls))) & (calls.end > window[0]) & (calls.start < window[1])
    ]
    has_workers = ["SingleProcess" not in trace.names[name] for name in own.name.tolist()]
    return LoaderWaits.of(start=own.start, end=own.end, has_workers=has_workers, stack=own.stack)


def _may_have_used_a_gpu(trace: Trace, calls: HostCalls) -> bool:
    has_nccl = any(name.startswith("nccl:") for name in trace.names)
    return has_nccl or trace.is_cut or bool(listed_devices(trace.header)) or bool(is_runtime(calls.kind).any())
