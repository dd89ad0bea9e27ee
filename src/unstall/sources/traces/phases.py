"""What the training thread was doing. A trace marks some phases; the forward pass must be told from its operators."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from unstall.sources.traces.names import Meanings
from unstall.timeline.arrays import count_before, count_by, is_among, max_by, stretches, take
from unstall.timeline.codes import Activity
from unstall.timeline.intervals import clipped, contains, union
from unstall.timeline.model import HostSpans
from unstall.timeline.table import Array, Intervals
from unstall.timeline.traced import CallKind, HostCalls

# Where two overlap, the later one in this list holds the time.
_PRECEDENCE = (
    *(Activity.FORWARD, Activity.BACKWARD, Activity.UPDATE, Activity.GRADIENTS, Activity.COLLECTIVE),
    *(Activity.SYNC, Activity.TRANSFER, Activity.COMPILE, Activity.CHECKPOINT, Activity.NEXT),
)
_BETWEEN_PASSES = (Activity.NEXT, Activity.UPDATE, Activity.GRADIENTS, Activity.CHECKPOINT)
Phases = dict[int, Intervals]  # a set for each activity


def training_threads(calls: HostCalls, meanings: Meanings, step_threads: Array) -> list[int]:
    """First the one that runs the loop, then those that run its backward passes."""
    activity = meanings.activity[calls.name]
    backward = np.unique(calls.thread[(activity == Activity.BACKWARD) & (calls.kind == int(CallKind.OPERATOR))])
    is_operator = calls.kind == int(CallKind.OPERATOR)
    signs = (
        step_threads,
        calls.thread[activity == Activity.UPDATE],
        calls.thread[is_operator & ~np.isin(calls.thread, backward)],
        calls.thread[is_operator | (calls.kind == int(CallKind.LAUNCH))],
        calls.thread,
    )
    main = next((int(np.bincount(threads).argmax()) for threads in signs if len(threads)), 0)
    return [main, *(thread for thread in backward.tolist() if thread != main)]


def phases_of(calls: HostCalls, meanings: Meanings, threads: list[int], steps: Intervals) -> Phases:
    activity, times = meanings.activity[calls.name], Intervals(calls.start, calls.end)
    is_main, is_helper = calls.thread == threads[0], np.isin(calls.thread, threads[1:])
    phases = {each: union(times[(activity == each) & (is_main | is_helper)]) for each in _PRECEDENCE}
    is_operator = calls.kind == int(CallKind.OPERATOR)
    if not is_operator.any():  # only the device was profiled
        is_operator = calls.kind == int(CallKind.LAUNCH)
    backward = union(phases[Activity.BACKWARD], times[is_helper & is_operator])
    phases[Activity.UPDATE] = _after_closures(phases[Activity.UPDATE], backward)
    marked = union(backward, *(phases[each] for each in _BETWEEN_PASSES))

    is_outermost = calls.outermost(is_operator) == np.arange(len(calls))
    loose = times[is_outermost & is_main & ~meanings.moves_data[calls.name] & (activity != Activity.COLLECTIVE)]
    models = phases[Activity.FORWARD]
    loose, models = (rows[~contains(marked, rows.start)] for rows in (union(loose, models), models))
    breaks = np.concatenate([steps.start, steps.end, *(phases[each].start for each in _BETWEEN_PASSES)])
    phases[Activity.BACKWARD] = backward = _joined(backward, np.append(breaks, loose.start))
    runs = _joined(loose, np.append(breaks, backward.start))

    # Tensor work that leads to a backward pass is forward, and so is all of it in a step that has none.
    next_backward, next_update, next_batch = (
        take(phases[each].start, count_before(phases[each].start, runs.start), np.inf)
        for each in (Activity.BACKWARD, Activity.UPDATE, Activity.NEXT)
    )
    step = count_before(steps.start, runs.start, or_at=True)
    trains = count_by(count_before(steps.start, backward.start, or_at=True), len(steps) + 1)[step] > 0
    model_from = -max_by(count_before(runs.start, models.start, or_at=True) - 1, -models.start, len(runs))
    step_end = take(steps.end, step - 1, np.inf)
    is_forward = (next_backward < np.min([next_update, next_batch, step_end], axis=0)) | ~trains | ~np.isnan(model_from)
    phases[Activity.FORWARD] = Intervals(np.fmax(runs.start, model_from), runs.end)[is_forward]
    before_update = ~is_forward & (next_update < np.min([next_backward, next_batch, step_end], axis=0))
    phases[Activity.GRADIENTS] = union(phases[Activity.GRADIENTS], runs[before_update])
    return phases


def _after_closures(updates: Intervals, backward: Intervals) -> Intervals:
    """An optimizer that is given a closure runs the forward and backward passes inside its step."""
    last = take(backward.end, count_before(backward.end, updates.end) - 1, -np.inf)
    return Intervals(np.maximum(updates.start, last), updates.end)


def _joined(rows: Intervals, breaks: Array) -> Intervals:
    """Neighbours become one, with the time between them, unless a break comes there."""
    first, last = stretches(count_before(np.sort(breaks), rows.start, or_at=True))
    return Intervals(rows.start[first], rows.end[last])


def spans_of(phases: Mapping[int, Intervals], window: tuple[float, float]) -> HostSpans:
    layers = [(each, clipped(phases[each], *window)) for each in _PRECEDENCE]
    edges = np.unique(np.concatenate([window, *(edge for _, rows in layers for edge in (rows.start, rows.end))]))
    activity, begins = np.full(len(edges) - 1, Activity.OTHER, np.uint8), np.ones(len(edges) - 1, bool)
    for each, rows in layers:
        inside = contains(rows, edges[:-1])
        activity[inside] = each
        begins[inside] = np.isin(edges[:-1][inside], rows.start)
    is_first = np.append(True, activity[1:] != activity[:-1]) | (begins & (activity != Activity.OTHER))
    start = edges[:-1][is_first]
    return HostSpans(start, np.append(start[1:], edges[-1]), activity[is_first], begins[is_first])


def step_times(steps: Intervals, spans: HostSpans) -> Array:
    """When each step's batch reached the model."""
    passes = spans.start[is_among(spans.activity, (Activity.FORWARD, Activity.BACKWARD))]
    first = take(passes, count_before(passes, steps.start), np.inf)
    return np.where(first < steps.end, first, steps.start)
