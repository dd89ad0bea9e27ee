"""Where the training loop begins and ends."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.timeline.arrays import count_by, is_among, max_by
from unstall.timeline.codes import SAME_INSTANT_S, Activity, Outcome
from unstall.timeline.model import Timeline
from unstall.timeline.table import Array, Flags, Floats, Table

MODEL_WORK = (Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD, Activity.UPDATE)
# More than these before training starts are not peeks or dry runs, but the work itself.
MAX_PEEKS = 4
MAX_PEEKED_BATCHES = 2
MAX_DRY_RUNS = 2
# A pause before the first step is set-up if it lasts this long, and this many usual steps.
SHORTEST_SET_UP_S, SET_UP_STEPS = 0.1, 3


@dataclass(frozen=True, eq=False)
class _Iterators(Table):
    """Those that the training thread itself read, of any loader."""

    start: Floats
    last_call: Floats
    is_work: Flags  # it was read too far to be a peek


def loop_bounds(timeline: Timeline) -> tuple[float, float] | None:
    """None if the thread ran no loop."""
    if timeline.traced is not None:
        return timeline.traced.window
    instants = np.append(timeline.marked_steps.time, _as_seen(timeline) or ())
    if not len(instants):
        return None
    start, end = max(float(instants.min()), timeline.known_from), float(instants.max())
    if timeline.earlier is not None:  # the loop was already under way
        start = timeline.known_from
    if end <= start:
        return None
    if timeline.totals is not None:  # they go on from the last span
        return start, float(timeline.spans.end[-1]) if len(timeline.spans) else end
    # The loop is over once the device has done its part.
    works = [device.work for device in timeline.devices]
    return start, max([end, *(float(w.end.max(initial=end, where=w.queued <= end + SAME_INSTANT_S)) for w in works)])


def _as_seen(timeline: Timeline) -> tuple[float, float] | None:
    spans, steps, iterators = timeline.spans, timeline.steps.time, _own_iterators(timeline)
    is_training = is_among(spans.activity, (Activity.BACKWARD, Activity.UPDATE))
    training_from = spans.start[is_training.argmax()] if is_training.any() else np.inf
    peeks = _count_peeks(iterators, steps, training_from)
    start = iterators.start[peeks] if len(iterators) else np.inf
    if len(steps) and (training_from < start or np.sum(steps < start) > MAX_DRY_RUNS + peeks or not len(iterators)):
        after_peeks = np.fmax.reduce(iterators.last_call[:peeks], initial=-np.inf)
        # With a closure, the update begins before the step that it runs.
        start = min(start, training_from, steps[steps > after_peeks].min(initial=np.inf))
    start = _after_set_up(timeline, start)
    in_loop = is_among(spans.activity, (*MODEL_WORK, Activity.NEXT))
    if not in_loop.any():
        return None
    end = spans.end[-1 - in_loop[::-1].argmax()]
    return (float(start), float(end)) if end > start else None


def _after_set_up(timeline: Timeline, start: float) -> float:
    """A script may call `iter(loader)`, and even take a batch, before it builds its model and its optimizer."""
    spans, steps = timeline.spans, timeline.steps.time[timeline.steps.time >= start]
    if len(steps) <= SET_UP_STEPS:
        return start
    early = spans[np.searchsorted(spans.end, start, side="right") : np.searchsorted(spans.start, steps[0])]
    first_work = early.start[is_among(early.activity, (*MODEL_WORK, Activity.COMPILE))].min(initial=steps[0])
    calls = early[is_among(early.activity, (Activity.ITER, Activity.NEXT)) & (early.end <= first_work)]
    resumed = np.append(calls.start[1:], first_work)[: len(calls)]
    is_long = resumed - calls.end > max(SHORTEST_SET_UP_S, SET_UP_STEPS * float(np.median(np.diff(steps))))
    is_peek = np.cumsum(calls.begins & (calls.activity == Activity.NEXT)) <= MAX_PEEKED_BATCHES
    return float(resumed[is_long & is_peek].max(initial=start))


def _own_iterators(timeline: Timeline) -> _Iterators:
    read, only_opened = [], []
    for loader in timeline.loaders:
        calls, count = loader.next_calls, len(loader.epochs)
        calls = calls[(calls.thread == timeline.thread) & ~calls.nested]
        taken, ran_out = count_by(calls.epoch, count), count_by(calls.epoch[calls.outcome == Outcome.END], count) > 0
        last_call = max_by(calls.epoch, calls.end, count)
        iterators = _Iterators(loader.epochs.start, last_call, ran_out | (taken > MAX_PEEKED_BATCHES))
        read.append(iterators[taken > 0])
        only_opened.append(iterators[loader.epochs.thread == timeline.thread])
    iterators = _Iterators.join(read) or _Iterators.join(only_opened)
    return iterators.sorted_by(iterators.start)


def _count_peeks(iterators: _Iterators, step_times: Array, training_from: float) -> int:
    """Leading iterators that were looked into and dropped before any training."""
    for count, next_start in enumerate(iterators.start[1 : MAX_PEEKS + 2]):
        steps = np.sum((step_times > iterators.start[count]) & (step_times < next_start))
        is_left_open = iterators.last_call[count] > next_start
        if iterators.is_work[count] or is_left_open or next_start > training_from or steps > 1:
            return count
    return len(iterators) - 1 if 0 < len(iterators) <= MAX_PEEKS + 1 else 0
