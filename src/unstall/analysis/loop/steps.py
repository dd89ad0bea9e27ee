"""The steps of the loop."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.bounds import MODEL_WORK
from unstall.analysis.loop.idle import Spans
from unstall.timeline.arrays import count_before, count_by, is_among, max_by, sum_by, sums_between, take
from unstall.timeline.codes import Activity
from unstall.timeline.model import StepStarts, Timeline
from unstall.timeline.table import Array, Flags, Floats, Intervals, Table


@dataclass(frozen=True, eq=False)
class Steps(Intervals):
    """Each step runs from the end of the one before to the end of its model work, or to its mark."""

    time: Floats  # when its batch reached the model
    is_eval: Flags
    has_backward: Flags
    lost: Floats
    is_profiled: Flags  # slowed by `--trace` or `--layers`
    profiling: Floats  # the seconds that went to our own work for those

    @property
    def usual(self) -> Steps:
        """For statistics: those that train, if any do, but none that was profiled or whose start was not seen."""
        return self[~self.is_profiled & (self.end > self.start) & (~self.is_eval | self.is_eval.all())]


@dataclass(frozen=True, eq=False)
class _Found(Table):
    time: Floats
    end: Floats
    is_eval: Flags
    has_backward: Flags


def steps_of(timeline: Timeline, spans: Spans, batch_times: Array) -> tuple[Steps, bool]:
    """As marked by hand, or else as the model ran. With no model, which it also tells, each batch is a step."""
    found = (
        _as_traced(timeline, timeline.traced.steps, spans)
        if timeline.traced
        else _as_the_model_ran(timeline.steps, spans)
    )
    if len(marked := timeline.marked_steps.time[timeline.marked_steps.time >= spans.start[0]]):
        found = _as_marked(marked, found, float(spans.end[-1]))
    if not (has_model := len(found) > 0):
        found = _Found.of(time=batch_times, end=batch_times, has_backward=np.ones(len(batch_times)))
    edges = np.append(spans.start[0], found.end)
    start, end = edges[:-1], edges[1:]
    lost = sums_between(spans.lost, np.maximum.accumulate(count_before(spans.start, edges)))
    ours = spans[spans.activity == Activity.PROFILER]
    ours = ours[ours.start < end.max(initial=-np.inf)]
    profiling = sum_by(count_before(start, ours.start, or_at=True) - 1, ours.seconds, len(end))
    is_profiled = count_by(count_before(end, timeline.profiled_steps.time), len(end) + 1)[:-1] > 0
    return Steps(start, end, found.time, found.is_eval, found.has_backward, lost, is_profiled, profiling), has_model


def _as_the_model_ran(starts: StepStarts, spans: Spans) -> _Found:
    starts = starts[(starts.time >= spans.start[0]) & (starts.time < spans.end[-1])]
    bounds = np.maximum.accumulate(np.append(count_before(spans.start, starts.time), len(spans)))

    def last_in_step(is_wanted: Array) -> Array:
        wanted = np.flatnonzero(is_wanted)
        before = count_before(wanted, bounds)
        return take(wanted, np.where(before[1:] > before[:-1], before[1:] - 1, -1), -1)

    end = np.fmax(take(spans.end, last_in_step(is_among(spans.activity, MODEL_WORK)), np.nan), starts.time)
    # An update with a closure opens during the step before its own, so it tells only where no backward is seen.
    is_backward = spans.activity == Activity.BACKWARD
    trained = last_in_step(is_backward if is_backward.any() else spans.activity == Activity.UPDATE) >= 0
    return _Found(starts.time, end, ~trained & (starts.evaluating | ~trained.any()), trained)


def _as_traced(timeline: Timeline, steps: Intervals, spans: Spans) -> _Found:
    training = spans.start[is_among(spans.activity, (Activity.BACKWARD, Activity.UPDATE))]
    trained = count_before(training, steps.end) > count_before(training, steps.start)
    return _Found(timeline.steps.time, steps.end, ~trained & timeline.steps.evaluating, trained)


def _as_marked(marked: Array, found: _Found, loop_end: float) -> _Found:
    """One step for each mark. A mark ends its step, unless the model's work shows that it comes first."""
    comes_first = len(found) and found.time[0] > marked[0] and found.time[-1] > marked[-1]
    end = np.append(marked[1:], loop_end) if comes_first else marked
    step = count_before(end, found.time)
    step[step == len(end)] = -1
    is_eval = max_by(step, ~found.is_eval, len(end)) == 0
    return _Found(np.fmin(end, -max_by(step, -found.time, len(end))), end, is_eval, ~is_eval)
