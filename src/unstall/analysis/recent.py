"""The latest stretch of a job that is being followed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import max_by, sum_by
from unstall.analysis.job import Job, analyse
from unstall.analysis.ledger import Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.trainer import Trainer
from unstall.store import notes, tables
from unstall.store.columns import Columns
from unstall.store.follow import FollowedLog
from unstall.store.format import MARKS
from unstall.store.reader import Recording
from unstall.timeline import facts
from unstall.timeline.codes import Outcome


@dataclass(frozen=True)
class WorkerPace:
    rank: int
    loader: str
    index: int
    batches_per_s: float
    busy_share: float  # making batches
    on_cpu_share: float
    slowest_batch_s: float | None


def recent_job(recording: Recording) -> Job:
    job = analyse(recording)
    return dataclasses.replace(job, trainers=[_within_the_window(trainer) for trainer in job.trainers])


def has_ended(recording: Recording) -> bool:
    launchers = [log for log in recording.logs if log.notes(facts.Launch)]
    others = [log for log in recording.logs if not log.is_worker]
    return bool(others) and all(log.ended or log.notes(notes.Exit) for log in launchers or others)


def steps_so_far(trainer: Trainer) -> int:
    """In the whole run, not just the window."""
    log = trainer.log
    if isinstance(log, FollowedLog):
        for table in (tables.MARKED_STEPS, tables.STEPS):
            if log.forgotten[table.kind]:
                return log.forgotten[table.kind] + len(log.rows(table, trainer.thread))
        if not trainer.has_model:
            return log.forgotten[tables.NEXT_CALLS.kind] + len(trainer.steps)
    return len(trainer.steps)


def since_last_step(trainer: Trainer) -> float:
    """By the process's own clock, which goes on being recorded when training hangs."""
    return max(trainer.log.last_word, trainer.end) - float(trainer.steps.end.max(initial=trainer.start))


def worker_paces(trainer: Trainer) -> list[WorkerPace]:
    paces = []
    for loader in trainer.loaders:
        count, made = loader.worker_count, loader.made
        made = made[(made.end > trainer.start) & (made.start < trainer.end) & (made.worker < count)]
        took = made.end - made.start
        inside = made.end.clip(max=trainer.end) - made.start.clip(min=trainer.start)
        parts = (np.ones(len(made)), inside, np.minimum(np.nan_to_num(made.cpu), inside))
        rate, busy, on_cpu = ((sum_by(made.worker, part, count) / trainer.loop_s).tolist() for part in parts)
        slowest = [None if np.isnan(each) else each for each in max_by(made.worker, took, count).tolist()]
        paces += [
            WorkerPace(trainer.rank, loader.name, n, rate[n], busy[n], on_cpu[n], slowest[n]) for n in range(count)
        ]
    return paces


def _within_the_window(trainer: Trainer) -> Trainer:
    """An epoch that began before the window stretches the loop back over time of which nothing is known."""
    log = trainer.log
    if not isinstance(log, FollowedLog) or not log.forgotten[MARKS]:
        return trainer
    known_from = log.marks(trainer.thread).time.min(initial=trainer.end)
    timeline = trainer.timeline[trainer.timeline.start >= known_from]
    if not len(timeline):
        return trainer
    start = float(timeline.start[0])
    steps = trainer.steps.replace(start=trainer.steps.start.clip(min=start))
    steps = steps.replace(lost=np.minimum(steps.lost, steps.end - steps.start))
    kept = steps.end > start
    loaders = [_joined_midway(loader, timeline, start) for loader in trainer.loaders]
    tallies = [
        dataclasses.replace(tally, epochs=loader.epochs, step_bytes=tally.step_bytes[kept])
        for tally, loader in zip(trainer.tallies, loaders, strict=True)
    ]
    return dataclasses.replace(
        trainer, start=start, timeline=timeline, steps=steps[kept], tallies=tallies, get_loaders=lambda: loaders
    )


def _joined_midway(loader: Loader, timeline: Columns, start: float) -> Loader:
    """The first pulls that are left of an old epoch look like its first ones. Mends `timeline` too."""
    pulls = loader.pulls
    is_old = loader.epochs.start[pulls.epoch] < start
    mistaken = is_old & pulls.at_boundary & (pulls.outcome != Outcome.END) & (pulls.seq > 0)
    for begin, end in zip(pulls.start[mistaken], pulls.end[mistaken], strict=True):
        inside = (timeline.end > begin) & (timeline.start < end) & (timeline.bucket == Bucket.epoch_boundary)
        timeline.bucket[inside] = Bucket.input
    place = pulls.place + np.isin(pulls.epoch, pulls.epoch[mistaken]) * loader.epochs.workers[pulls.epoch].clip(min=1)
    pulls = pulls.replace(at_boundary=pulls.at_boundary & ~mistaken, place=place)
    # Ranks keep different parts of it, which must not read as epochs of different lengths.
    epochs = loader.epochs.replace(ran_out=loader.epochs.ran_out & (loader.epochs.start >= start))
    return dataclasses.replace(loader, pulls=pulls, epochs=epochs)
