"""The timeline of a process's training thread."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from unstall.sources.recorded.device import device_info_of, devices_of
from unstall.sources.recorded.loaders import loaders_of, workers_of
from unstall.sources.recorded.numbering import numbered, shared_stacks, stack_of
from unstall.sources.recorded.totals import earlier_totals, has_totals, totals_of
from unstall.store import notes, tables
from unstall.store.decoding import NANOSECOND, Rows
from unstall.store.follow import FollowedLog
from unstall.store.format import MARKS
from unstall.store.reader import ProcessLog, rows_of
from unstall.timeline import facts
from unstall.timeline.arrays import is_among
from unstall.timeline.codes import Activity
from unstall.timeline.device import MemoryReadings
from unstall.timeline.host import BlockedSamples, CpuTotals, Host, ReadTotals
from unstall.timeline.layers import LayerProbes, LayerSteps, LayerTimeline, ModuleCalls
from unstall.timeline.loading import LoaderTimeline
from unstall.timeline.model import (
    Collections,
    Data,
    HookTimes,
    HostSpans,
    InferenceCalls,
    InputShapes,
    ModelInputs,
    Recompile,
    StepStarts,
    Timeline,
    UserSpans,
)
from unstall.timeline.stacks import CallSites, StackSamples
from unstall.timeline.table import Instants, Intervals, is_sorted

_UNKNOWN_BLOCKER = facts.Blocker("unknown")
# What is unknown once each hook has failed. Runs of format 1 call the forward hook `modules`.
_RECORDED_BY = {
    "loader": Data.LOADER_CALLS,
    "fetch": Data.FETCHES,
    "stacks": Data.STACKS,
    "collector": Data.COLLECTIONS,
    "compiler": Data.COMPILES,
    "collectives": Data.COLLECTIVES,
    **dict.fromkeys(("forward", "modules", "backward", "optimizer"), Data.MODEL_CALLS),
}


def training_threads(log: ProcessLog) -> list[int]:
    """Those that may have trained."""
    return sorted({*log.threads(MARKS), *log.threads(tables.MARKED_STEPS.kind)})


def timeline_of(log: ProcessLog, of_host: Sequence[ProcessLog], host: Host) -> Timeline:
    """`of_host` are the logs of `host.processes`."""
    threads, process_of = training_threads(log), dict(zip(of_host, host.processes, strict=True))
    earlier = log.last(notes.EarlierLoop)
    threads = [earlier.thread] if earlier else threads
    thread = threads[0] if len(threads) == 1 else max(threads, key=lambda each: _training_done(log, each))
    logs, workers = workers_of(log, of_host)
    stacks, stack_numbers = shared_stacks(logs)

    def with_stacks(rows: Rows) -> Rows:
        return rows.replace(stack=stack_numbers(rows.stack, vars(rows).get("process")))

    spans = _spans(log, thread, process_of[log].last_heard)
    info, group = device_info_of(log, thread), log.last(notes.DataParallelGroup)
    collections = with_stacks(log.rows(tables.COLLECTIONS))
    blocked, user_spans = rows_of(logs, tables.BLOCKED_ON), rows_of(logs, tables.SPANS)
    blockers, blocker_numbers = numbered(
        [dict(enumerate(each.notes(facts.Blocker))) for each in logs], _UNKNOWN_BLOCKER
    )
    span_names, name_numbers = numbered([each.names() for each in logs], "")
    gaps = np.array([(gap.start, gap.end) for gap in log.notes(notes.Gap)]).reshape(-1, 2) * NANOSECOND
    known_from, steps_before = _what_was_let_go(log, spans)
    anomalies = log.last(notes.AnomalyDetection)
    loaders = loaders_of(logs, workers, stacks, stack_numbers)
    return Timeline(
        spans,
        processes=[process_of[each] for each in logs],
        thread=thread,
        placement=_placement(log),
        data_parallel_group=group.number if group else None,
        ddp=max(log.notes(facts.DdpSettings), key=lambda each: each.gradient_bytes, default=None),
        host=host,
        steps=log.rows(tables.STEPS, thread).typed(StepStarts),
        marked_steps=log.rows(tables.MARKED_STEPS, thread).typed(Instants),
        profiled_steps=log.rows(tables.PROFILED_STEPS, thread).typed(Instants),
        inference_calls=with_stacks(log.rows(tables.INFERENCE_CALLS, thread)).typed(InferenceCalls),
        inputs=log.rows(tables.INPUTS, thread).typed(ModelInputs),
        shapes=log.rows(tables.SHAPES, thread).typed(InputShapes),
        anomaly_detection=stack_of(log, anomalies.stack) if anomalies else None,
        collections=collections.sorted_by(collections.start).typed(Collections),
        recompiles=[
            Recompile(each.time * NANOSECOND, each.function, each.guard) for each in log.notes(notes.Recompile)
        ],
        device_info=info,
        devices=devices_of(log, thread, spans, stack_numbers),
        memory=log.rows(tables.MEMORY, thread).typed(MemoryReadings),
        loaders=loaders,
        layers=_layers(log, thread),
        stacks=stacks,
        samples=with_stacks(rows_of(logs, tables.SAMPLES)).typed(StackSamples),
        call_sites=with_stacks(log.rows(tables.CALLS, thread)).typed(CallSites),
        cpu=rows_of(logs, tables.USAGE).typed(CpuTotals),
        reads=rows_of(logs, tables.READS).typed(ReadTotals),
        blocked=blocked.replace(blocker=blocker_numbers(blocked.blocker, blocked.process)).typed(BlockedSamples),
        blockers=blockers,
        user_spans=user_spans.replace(name=name_numbers(user_spans.name, user_spans.process)).typed(UserSpans),
        span_names=span_names,
        hook_times=log.rows(tables.HOOK_TIMES, thread).typed(HookTimes),
        unknown=_unknown(log, info, loaders),
        gaps=Intervals(*gaps.T),
        known_from=known_from,
        steps_before=steps_before,
        earlier=earlier_totals(earlier) if earlier and not isinstance(log, FollowedLog) else None,
        totals=totals_of(log, thread, spans),
        steps_of_other_threads=[
            log.count(tables.STEPS, other)
            for other in log.threads(tables.STEPS.kind)
            if other != thread and np.any(log.marks(other).activity == Activity.UPDATE)
        ],
    )


def _training_done(log: ProcessLog, thread: int) -> tuple[int, int, int]:
    activity = log.marks(thread).activity
    training = is_among(activity, (Activity.BACKWARD, Activity.UPDATE)).sum()
    return int(training), log.count(tables.STEPS, thread) + log.count(tables.MARKED_STEPS, thread), len(activity)


def _spans(log: ProcessLog, thread: int, last_heard: float) -> HostSpans:
    """A killed or running process may be in the middle of something, which has lasted until its last record."""
    marks = log.marks(thread)
    edges = marks.time if is_sorted(marks.time) else np.maximum.accumulate(marks.time)
    if len(marks) == 1 or (len(marks) and marks.activity[-1] != Activity.OTHER):
        edges = np.append(edges, edges[-1] if has_totals(log, thread) else max(edges[-1], last_heard))
    count = max(0, len(edges) - 1)
    return HostSpans(edges[:-1], edges[1:], marks.activity[:count], marks.begins[:count])


def _placement(log: ProcessLog) -> facts.Placement:
    last = log.last(facts.Placement) or facts.Placement(0, 1)
    in_group = any(each.in_group for each in log.notes(facts.Placement))  # also once the group has been destroyed
    return facts.Placement(last.rank, last.world_size, last.attempt, in_group)


def _layers(log: ProcessLog, thread: int) -> LayerTimeline:
    return LayerTimeline(
        log.notes(facts.Layer),
        log.rows(tables.LAYER_STEPS, thread).typed(LayerSteps),
        log.rows(tables.LAYER_CALLS, thread).typed(ModuleCalls),
        log.rows(tables.LAYER_PROBES, thread).typed(LayerProbes),
        log.notes(facts.Graph),
        [option for note in log.notes(notes.Unmatched) for option in note.options],
    )


def _what_was_let_go(log: ProcessLog, spans: HostSpans) -> tuple[float, int]:
    """From when the loop is known and, of a run that is being followed, the steps before that."""
    earlier = log.last(notes.EarlierLoop)
    known_from, summed = (earlier.known_from, earlier.steps) if earlier else (-math.inf, 0)
    if not isinstance(log, FollowedLog):
        return known_from, 0
    counts = (log.forgotten[table.kind] for table in (tables.MARKED_STEPS, tables.STEPS))
    has_model = log.count(tables.STEPS) or log.count(tables.MARKED_STEPS)
    steps = next(filter(None, counts), 0 if has_model else log.forgotten[tables.NEXT_CALLS.kind])
    return float(spans.start[0]) if log.forgotten[MARKS] and len(spans) else known_from, summed + steps


def _unknown(log: ProcessLog, device: facts.DeviceInfo, loaders: Sequence[LoaderTimeline]) -> frozenset[Data]:
    unknown = {_RECORDED_BY[each.probe] for each in log.notes(facts.Problem) if each.probe in _RECORDED_BY}
    if not device.is_timed:
        unknown |= {Data.DEVICE_TIME, Data.SYNCS}
    if any(len(each.next_calls) for each in loaders) and not any(len(each.batches) for each in loaders):
        unknown.add(Data.FETCHES)
    return frozenset(unknown)
