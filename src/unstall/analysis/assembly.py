"""Puts a Trainer together from its process's records."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import is_among, stretches
from unstall.analysis.batches import join_makers
from unstall.analysis.calls import charge_calls, outermost_calls
from unstall.analysis.ledger import SAME_INSTANT_S, Bucket, add_lost_time, build_timeline
from unstall.analysis.loaders import build_loader, with_losses, with_wait_parts
from unstall.analysis.loop import (
    describe_steps,
    loop_bounds,
    steps_as_marked,
    steps_ending_at,
    widen_to_marks,
    with_probing,
)
from unstall.analysis.stacks import StackBook
from unstall.analysis.tallies import tally
from unstall.analysis.thinned import is_thinned
from unstall.analysis.trainer import Trainer
from unstall.store import notes, tables
from unstall.store.columns import Array, Columns, is_sorted
from unstall.store.format import MARKS
from unstall.store.reader import NANOSECOND, ProcessLog
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Outcome, ThreadState


def build_trainer(log: ProcessLog, worker_logs: dict[int, list[ProcessLog]]) -> Trainer | None:
    """None if the process has no loop. `worker_logs` holds the workers of its host, by process id."""
    threads = sorted({*log.threads(MARKS), *log.threads(tables.MARKED_STEPS.kind)})
    if not threads:
        return None
    thread = max(threads, key=lambda thread: _claim_to_train(log, thread)) if len(threads) > 1 else threads[0]
    marks = _marks_until_last_word(log, thread)
    steps = log.rows(tables.STEPS, thread)
    epochs, pulls, teardowns = (
        log.rows(table).sorted_by("start") for table in (tables.EPOCHS, tables.NEXT_CALLS, tables.TEARDOWNS)
    )
    own_pulls = pulls.where((pulls.thread == thread) & ~pulls.nested)
    is_own = _is_pulled(epochs, own_pulls) | (not len(own_pulls) and epochs.thread == thread)
    marked = log.rows(tables.MARKED_STEPS, thread).time
    loop = widen_to_marks(loop_bounds(marks, steps, epochs[is_own], own_pulls), marked)
    if loop is None:
        return None
    progress = log.rows(tables.DEVICE_PROGRESS, thread)
    if is_thinned(log, thread):  # its totals go on from the last mark
        loop = loop[0], float(marks.time[-1]) if len(marks) > 1 else loop[1]
    else:  # the loop is over once the device has done its part
        loop = loop[0], float(progress.done.max(initial=loop[1], where=progress.queued <= loop[1] + SAME_INSTANT_S))
    pulls, teardowns = (rows.where((rows.end > loop[0]) & (rows.start < loop[1])) for rows in (pulls, teardowns))
    epochs = epochs[_is_pulled(epochs, pulls) | ((epochs.start >= loop[0]) & (epochs.start < loop[1]))]

    timeline = _timeline(log, thread, marks, steps, progress, loop)
    first, last = np.searchsorted(marks.time, loop)
    updates = np.count_nonzero(marks.begins[first:last] & (marks.activity[first:last] == Activity.UPDATE))
    del marks, own_pulls, progress  # in a long run, they are as large as what is still to be read
    calls = charge_calls(outermost_calls(epochs, pulls, teardowns, thread), timeline)
    in_loaders_s = float((calls.end - calls.start).sum())
    epochs = with_losses(epochs, calls, Activity.ITER)
    pulls = with_losses(pulls, calls, Activity.NEXT)
    teardowns = with_losses(teardowns, calls, Activity.TEARDOWN)
    del calls

    steps, has_model = _steps(log, thread, steps, pulls, timeline, loop)
    makers = join_makers(log, epochs, pulls, worker_logs)
    stacks = StackBook(makers.logs, thread)
    settings = {note.id: note for note in log.notes(facts.LoaderSettings)}
    loaders = [
        build_loader(
            note, stacks.stack(note.stack), epochs[epochs.loader == note.id], pulls, teardowns, makers, steps.time
        )
        for note in settings.values()
        if np.any(epochs.loader == note.id)
    ]
    tallies = [tally(loader, steps) for loader in loaders]
    return Trainer(
        log,
        thread,
        *loop,
        timeline,
        steps,
        in_loaders_s,
        int(updates),
        has_model,
        tallies,
        lambda: list(map(with_wait_parts, loaders)),
        stacks,
        makers.logs,
    )


def _steps(
    log: ProcessLog, thread: int, steps: Columns, pulls: Columns, timeline: Columns, loop: tuple[float, float]
) -> tuple[Columns, bool]:
    """As marked by hand, or else as the model ran; with no model, which it also tells, one for each batch."""
    marked = log.rows(tables.MARKED_STEPS, thread).time
    steps = describe_steps(steps, timeline, loop)
    if len(marked):
        steps = steps_as_marked(marked, steps, timeline, loop)
    has_model = len(steps) > 0
    if not has_model:
        ends = pulls.end[pulls.is_outermost & (pulls.outcome == Outcome.BATCH)]
        steps = steps_ending_at(ends, np.zeros(len(ends), dtype=bool), timeline, loop)
    return with_probing(steps, log.rows(tables.PROFILED_STEPS, thread).time, timeline), has_model


def _is_pulled(epochs: Columns, pulls: Columns) -> Array:
    return np.isin(epochs.id, pulls.epoch[stretches(pulls.epoch)[0]])


def _claim_to_train(log: ProcessLog, thread: int) -> tuple[int, int, int]:
    activity = log.marks(thread).activity
    training = is_among(activity, (Activity.BACKWARD, Activity.UPDATE)).sum()
    steps = sum(len(log.rows(table, thread)) for table in (tables.STEPS, tables.MARKED_STEPS))
    return int(training), steps, len(activity)


def _marks_until_last_word(log: ProcessLog, thread: int) -> Columns:
    """A killed or running process may be in the middle of something, which has lasted until its last record."""
    marks = log.marks(thread)
    time = marks.time if is_sorted(marks.time) else np.maximum.accumulate(marks.time)
    if len(marks) > 1 and marks.activity[-1] == Activity.OTHER:
        return marks.replace(time=time)
    last_word = time[-1:].max(initial=log.origin)
    if not is_thinned(log, thread):
        last_word = max(last_word, log.last_word)
    return Columns(
        time=np.append(time, last_word),
        activity=np.append(marks.activity, np.uint8(Activity.OTHER)),
        begins=np.append(marks.begins, False),
    )


def _timeline(
    log: ProcessLog, thread: int, marks: Columns, steps: Columns, progress: Columns, loop: tuple[float, float]
) -> Columns:
    timeline = build_timeline(marks, steps.time, log.rows(tables.COLLECTIONS).sorted_by("start"), loop)
    if not len(steps) and len(log.rows(tables.MARKED_STEPS, thread)):  # the steps' work is of a kind that we cannot see
        timeline.bucket[timeline.bucket == Bucket.other] = Bucket.forward
    samples = log.rows(tables.SAMPLES, thread)
    gil_waits = samples[samples.state == ThreadState.WAITING_FOR_GIL]
    gaps = np.array([(gap.start, gap.end) for gap in log.notes(notes.Gap)]) * NANOSECOND
    device = log.last(facts.DeviceInfo)
    if device is not None and not device.is_timed:
        lost, gil, backlog = np.zeros((3, len(timeline)))
        return timeline.replace(lost=lost, gil=gil, backlog=backlog)
    return add_lost_time(timeline, progress if device and device.name != "cpu" else None, gil_waits, gaps)
