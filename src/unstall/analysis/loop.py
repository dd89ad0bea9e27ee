"""Where the training loop begins and ends, and its steps."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import count_before, is_among, max_by, sum_by, sums_between, take
from unstall.analysis.joins import find
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import Activity, Outcome

MODEL_WORK = (Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD, Activity.UPDATE)
# More than these before training starts are not peeks or dry runs, but the work itself.
MAX_PEEKS = 4
MAX_PEEKED_BATCHES = 2
MAX_DRY_RUNS = 2


def loop_bounds(marks: Columns, steps: Columns, epochs: Columns, pulls: Columns) -> tuple[float, float] | None:
    """`marks` ends with the last instant that is known of the thread."""
    is_training = is_among(marks.activity, (Activity.BACKWARD, Activity.UPDATE))
    training_from = marks.time[is_training.argmax()] if is_training.any() else np.inf
    peeks = _count_peeks(epochs, pulls, steps.time, training_from)
    start = epochs.start[peeks] if len(epochs) else np.inf
    if len(steps) and (training_from < start or np.sum(steps.time < start) > MAX_DRY_RUNS + peeks or not len(epochs)):
        after_peeks = pulls.end[np.isin(pulls.epoch, epochs.id[:peeks])].max(initial=-np.inf)
        # With a closure, the update begins before the step that it runs.
        start = min(start, training_from, steps.time[steps.time > after_peeks].min(initial=np.inf))
    last_in_loop = is_among(marks.activity[:-1], (*MODEL_WORK, Activity.NEXT)).tobytes().rfind(True)
    if last_in_loop < 0 or not np.isfinite(start):
        return None
    end = marks.time[last_in_loop + 1]
    return (float(start), float(end)) if end > start else None


def _count_peeks(epochs: Columns, pulls: Columns, step_times: Array, training_from: float) -> int:
    """Leading iterators that were looked into and dropped before any training."""
    if len(epochs) < 2:
        return 0
    epoch = find(epochs.id, pulls.epoch)
    last_pull = max_by(epoch, pulls.end, len(epochs))
    ran_out = sum_by(epoch, pulls.outcome == Outcome.END, len(epochs)) > 0
    is_work = ran_out | (sum_by(epoch, np.ones(len(pulls)), len(epochs)) > MAX_PEEKED_BATCHES)
    for count, next_start in enumerate(epochs.start[1 : MAX_PEEKS + 2]):
        steps = np.sum((step_times > epochs.start[count]) & (step_times < next_start))
        if is_work[count] or last_pull[count] > next_start or next_start > training_from or steps > 1:
            return count
    return len(epochs) - 1 if len(epochs) <= MAX_PEEKS + 1 else 0


def describe_steps(steps: Columns, timeline: Columns, loop: tuple[float, float]) -> Columns:
    """Each step runs from the end of the one before to the end of its own model work, so its waits come first."""
    steps = steps.where((steps.time >= loop[0]) & (steps.time < loop[1]))

    def last_in_step(is_wanted: Array) -> Array:
        segments = np.flatnonzero(is_wanted)
        before = np.append(count_before(timeline.start[segments], steps.time), len(segments))
        before = np.maximum.accumulate(before)
        return take(segments, np.where(before[1:] > before[:-1], before[1:] - 1, -1), -1)

    end = np.fmax(take(timeline.end, last_in_step(is_among(timeline.activity, MODEL_WORK)), np.nan), steps.time)
    # An update with a closure opens during the step before its own, so it tells only where no backward is seen.
    is_backward = timeline.activity == Activity.BACKWARD
    trained = last_in_step(is_backward if is_backward.any() else timeline.activity == Activity.UPDATE) >= 0
    is_eval = ~trained & (steps.evaluating | ~trained.any())
    return steps_ending_at(end, is_eval, timeline, loop).replace(time=steps.time, has_backward=trained)


def steps_ending_at(end: Array, is_eval: Array, timeline: Columns, loop: tuple[float, float]) -> Columns:
    edges = np.append(loop[0], end)
    lost = sums_between(timeline.lost, np.maximum.accumulate(count_before(timeline.start, edges)))
    return Columns(time=edges[1:], start=edges[:-1], end=edges[1:], is_eval=is_eval, has_backward=~is_eval, lost=lost)


def widen_to_marks(loop: tuple[float, float] | None, marked: Array) -> tuple[float, float] | None:
    """The loop, with every `unstall.step()` inside it."""
    instants = np.append(marked, loop or ())
    return (float(instants.min()), float(instants.max())) if len(instants) and np.ptp(instants) else None


def steps_as_marked(marked: Array, found: Columns, timeline: Columns, loop: tuple[float, float]) -> Columns:
    """One step for each mark. A mark ends its step, unless the model's work shows that it comes first."""
    comes_first = len(found) and found.time[0] > marked[0] and found.time[-1] > marked[-1]
    end = np.append(marked[1:], loop[1]) if comes_first else marked
    step = np.searchsorted(end, found.time)
    step[step == len(end)] = -1
    is_eval = max_by(step, ~found.is_eval, len(end)) == 0
    return steps_ending_at(end, is_eval, timeline, loop).replace(
        time=np.fmin(end, -max_by(step, -found.time, len(end)))
    )


def with_probing(steps: Columns, probed: Array, timeline: Columns) -> Columns:
    """Adds `is_probed`, and `profiling`: the time in each step that went to our own work."""
    ours = timeline[timeline.activity == Activity.PROFILER]
    step = np.searchsorted(steps.start, ours.start, side="right") - 1
    step[ours.start >= steps.end.max(initial=-np.inf)] = -1
    is_probed = sum_by(np.searchsorted(steps.end, probed), np.ones(len(probed)), len(steps) + 1)[:-1] > 0
    return steps.replace(is_probed=is_probed, profiling=sum_by(step, ours.end - ours.start, len(steps)))


def usual_steps(steps: Columns) -> Columns:
    """For statistics: not those that were probed, nor a first marked one whose start was not seen."""
    return steps.where(~steps.is_probed & (steps.end > steps.start))
