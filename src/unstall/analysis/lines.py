"""The lines that hold each waiting bucket's lost time."""

from __future__ import annotations

import numpy as np

from unstall.analysis.arrays import is_among, max_by, ratio, sum_by, take
from unstall.analysis.ledger import LOADING, USEFUL, Bucket, segments_in
from unstall.analysis.loaders import WAIT_PARTS, Loader
from unstall.analysis.stacks import TRAINER, Profile
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.store.tables import CALLS, COLLECTIONS
from unstall.timeline.codes import Activity, Stage, ThreadState

_ANY_STATE = (ThreadState.ON_CPU, ThreadState.BLOCKED)
_MAKING = {"sampling": Stage.FETCH, "collating": Stage.COLLATE}


def bucket_profile(trainer: Trainer, bucket: Bucket) -> Profile:
    if bucket in USEFUL:
        return gil_holders(trainer, float(trainer.lost_to_gil[bucket]))
    if bucket in LOADING:
        at_boundary = bucket == Bucket.epoch_boundary
        return Profile(_loader_profile(trainer, loader, at_boundary) for loader in trainer.loaders)
    timeline = trainer.timeline
    if bucket not in (Bucket.gc, Bucket.compile, Bucket.checkpoint):
        samples = trainer.sampled.where(is_among(timeline.bucket[trainer.sampled.segment], (bucket,)))
        seconds = timeline.lost[samples.segment] - timeline.gil[samples.segment]
        return segment_profile(trainer, samples, seconds, float(trainer.lost[bucket] - trainer.lost_to_gil[bucket]))
    segments = timeline[segments_in(timeline, bucket)]
    segments = segments.replace(lost=segments.lost - segments.gil)
    if bucket == Bucket.gc:
        return collection_profile(trainer, segments)
    if bucket == Bucket.compile:  # its stacks are too deep for a sample to reach the user's line
        return call_profile(trainer, segments, Activity.COMPILE)
    return checkpoint_profile(trainer, segments)


def segment_profile(trainer: Trainer, samples: Columns, seconds: Array, total: float) -> Profile:
    """As `StackBook.spread` over segments, but it looks only at those with `samples`, which lost these `seconds`."""
    lasted = trainer.timeline.end[samples.segment] - trainer.timeline.start[samples.segment]
    weight = ratio(seconds, lasted) * samples.weight * is_among(samples.state, _ANY_STATE)
    return trainer.stacks.profile(samples, weight, total)


def collection_profile(trainer: Trainer, segments: Columns) -> Profile:
    collections = trainer.log.rows(COLLECTIONS).sorted_by("start")
    return _at_latest_call(trainer, segments, collections.start, collections.stack)


def checkpoint_profile(trainer: Trainer, segments: Columns) -> Profile:
    sampled = trainer.stacks.spread(segments.start, segments.end, segments.lost)
    return sampled if sampled.total else call_profile(trainer, segments, Activity.CHECKPOINT)


def call_profile(trainer: Trainer, segments: Columns, activity: int) -> Profile:
    calls = trainer.log.rows(CALLS, trainer.thread)
    calls = calls[calls.activity == activity]
    return _at_latest_call(trainer, segments, calls.time, calls.stack)


def _at_latest_call(trainer: Trainer, segments: Columns, times: Array, stacks: Array) -> Profile:
    call = np.searchsorted(times, segments.end) - 1
    return trainer.stacks.at_calls(stacks, sum_by(call, segments.lost, len(times)))


def gil_holders(trainer: Trainer, seconds: float) -> Profile:
    """What the trainer's other threads were running when it was found waiting for the GIL."""
    if not seconds:
        return Profile()
    own, others = trainer.stacks.own, trainer.stacks.of_other_threads
    waits = own[own.state == ThreadState.WAITING_FOR_GIL]
    others = others[is_among(others.state, (ThreadState.ON_CPU, ThreadState.BESIDE))]
    next_wait = np.searchsorted(waits.time, others.time)
    is_during = take(waits.time - waits.weight, next_wait, np.inf) <= others.time
    others = others.replace(process=np.full(len(others), TRAINER))
    return trainer.stacks.profile(others, np.where(is_during, others.weight, 0), seconds)


def _loader_profile(trainer: Trainer, loader: Loader, at_boundary: bool) -> Profile:
    pulls = loader.pulls
    chosen = pulls.at_boundary == at_boundary
    parts = [wait_profile(trainer, loader, part, loader.lost_in(part) * chosen) for part in WAIT_PARTS]
    if at_boundary:
        parts += [trainer.stacks.spread(rows.start, rows.end, rows.lost) for rows in (loader.epochs, loader.teardowns)]
    return Profile(parts)


def wait_profile(
    trainer: Trainer, loader: Loader, part: str, seconds: Array, states: tuple[int, ...] = _ANY_STATE
) -> Profile:
    """Charges `seconds`, one figure a pull, to the thread and the stretch of time that this part waited for."""
    if not seconds.any():
        return Profile()
    pulls, batches, spread = loader.pulls, loader.batches, trainer.stacks.spread
    if part == "sampler":
        return spread(pulls.start, pulls.end, seconds, TRAINER, (Stage.SAMPLER,))
    if part == "handoff":
        return spread(pulls.start, pulls.end, seconds, TRAINER, (Stage.RECEIVE,))
    if part in _MAKING:
        # The whole making of a late batch is to blame, not just its last moments, which are what the wait overlaps.
        start = np.minimum(take(batches.start, pulls.batch, np.inf), pulls.start)
        process = take(batches.process, pulls.batch, -1)
        return spread(start, take(batches.end, pulls.batch, -np.inf), seconds, process, (_MAKING[part],), states)
    by_epoch = sum_by(pulls.epoch, seconds, len(loader.epochs))
    if part == "starting":
        return starting_profile(trainer, loader, by_epoch)
    if part == "tail":
        return tail_profile(trainer, loader, by_epoch)
    return teardown_profile(trainer, loader, by_epoch)


def starting_profile(trainer: Trainer, loader: Loader, by_epoch: Array) -> Profile:
    workers = loader.workers
    start = loader.epochs.start[workers.epoch]
    seconds = _shared(workers.epoch, np.nan_to_num(workers.ready - start), by_epoch)
    return trainer.stacks.spread(start, workers.ready, seconds, workers.process, (Stage.START,))


def tail_profile(trainer: Trainer, loader: Loader, by_epoch: Array) -> Profile:
    last = loader.batches[loader.batches.tail > 0]
    end = last.end - last.collate
    return trainer.stacks.spread(end - last.tail, end, _shared(last.epoch, last.tail, by_epoch), last.process)


def teardown_profile(trainer: Trainer, loader: Loader, by_epoch: Array) -> Profile:
    """The workers' own lines, where they linger in the user's code; else the line at which the trainer waits."""
    teardowns, workers, count = loader.teardowns, loader.workers, len(loader.epochs)
    start, end = (max_by(teardowns.epoch, times, count) for times in (teardowns.start, teardowns.end))
    seconds = _shared(workers.epoch, np.ones(len(workers)), by_epoch)
    in_workers = trainer.stacks.spread(start[workers.epoch], end[workers.epoch], seconds, workers.process)
    hottest = in_workers.hottest()
    if hottest and hottest[0].where.is_users:
        return in_workers
    return trainer.stacks.spread(start, end, by_epoch)


def _shared(epoch: Array, weight: Array, by_epoch: Array) -> Array:
    return by_epoch[epoch] * ratio(weight, sum_by(epoch, weight, len(by_epoch))[epoch])
