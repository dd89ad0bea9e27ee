"""Where every rank and worker stood, in a job that has stopped getting on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.stacks import TRAINER, Line, where
from unstall.analysis.trainer import Trainer
from unstall.store import notes
from unstall.store.reader import NANOSECOND
from unstall.store.tables import BATCHES
from unstall.timeline.codes import Activity, Stage

# Every live process writes twice a second.
SILENT_S = 2.5
_DOING = {
    Activity.NEXT: "waiting for a batch",
    Activity.ITER: "starting a loader",
    Activity.TEARDOWN: "ending a loader's workers",
    Activity.FORWARD: "in forward",
    Activity.LOSS: "in forward",
    Activity.COMPILED: "in forward",
    Activity.BACKWARD: "in backward",
    Activity.UPDATE: "in the optimizer",
    Activity.CHECKPOINT: "saving",
    Activity.SYNC: "waiting for the device",
    Activity.COLLECTIVE: "waiting for other ranks",
}
_MAY_AWAIT_PEERS = frozenset(
    {Activity.COLLECTIVE, Activity.SYNC, Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD}
)
_WORKING = {Stage.FETCH: "reading a sample", Stage.COLLATE: "collating", Stage.START: "starting", Stage.EXIT: "exiting"}
IN_LOOP_CODE, IDLE, SILENT, ENDED, MOVING = "in the script's own code", "idle", "silent", "ended", "getting on"


@dataclass(frozen=True)
class Standstill:
    rank: int
    pid: int
    loader: str | None  # for a worker
    doing: str
    for_s: float | None = None
    blocked_on: str | None = None  # as in facts.Blocker
    where: Line | None = None
    stack: list[Line] | None = None
    other_threads: list[list[Line]] | None = None
    batches_made: int | None = None


def hung_for(job: Job) -> float | None:
    """Seconds, if a rank has stalled for good and not for a rank that is still at work, such as one that saves."""
    stalls = [(trainer, note) for trainer in job.trainers if (note := _lasting_stall(job, trainer))]
    if stalls and any(_is_at_work(job, trainer) for trainer in job.trainers):
        stalls = [(each, note) for each, note in stalls if not (each.is_in_group and note.activity in _MAY_AWAIT_PEERS)]
    return max((trainer.log.last_word - note.since * NANOSECOND for trainer, note in stalls), default=None)


def _lasting_stall(job: Job, trainer: Trainer) -> notes.Standing | None:
    """A process that reached its own end got over the stall, unless an exception came from that very line."""
    note = _current(trainer)
    if note is None or not note.is_stalled:
        return None
    if trainer.log.ended:
        crash, stack = trainer.log.last(notes.Crash), trainer.stacks.stack
        return note if crash and where(stack(crash.stack)) == where(stack(note.stack)) else None
    ending = job.exit_of(trainer)
    return None if ending and ending.code == 0 and not ending.ended else note


def _is_at_work(job: Job, trainer: Trainer) -> bool:
    note = _current(trainer)
    is_alive = not trainer.log.ended and job.last_words[trainer.log.process.host] - trainer.log.last_word <= SILENT_S
    return is_alive and (note is None or not (note.is_stalled or note.activity in _MAY_AWAIT_PEERS))


def standstills(job: Job) -> list[Standstill]:
    """Each rank, followed by its workers."""
    found = []
    for trainer in job.trainers:
        now = job.last_words[trainer.log.process.host]
        found.append(_standstill(trainer, TRAINER, None, _current(trainer), now))
        for loader in trainer.tallies:
            workers = loader.workers[loader.workers.epoch == len(loader.epochs) - 1]
            for process in workers.process[workers.process > TRAINER].tolist():
                log = trainer.logs[process]
                note, made_until = log.last(notes.Standing), log.rows(BATCHES).end.max(initial=-np.inf)
                is_current = note is not None and note.time * NANOSECOND > made_until
                found.append(_standstill(trainer, process, loader.name, note if is_current else None, now))
    return found


def _current(trainer: Trainer) -> notes.Standing | None:
    note = trainer.log.last(notes.Standing)
    if note is None or note.time == note.since:
        return None
    return note if note.time * NANOSECOND > trainer.steps.time.max(initial=-np.inf) else None


def _standstill(
    trainer: Trainer, process: int, loader: str | None, note: notes.Standing | None, now: float
) -> Standstill:
    log = trainer.logs[process]
    who, quiet_s = (trainer.rank, log.process.pid, loader), now - log.last_word
    if quiet_s > SILENT_S or note is None:
        doing = ENDED if log.ended else SILENT if quiet_s > SILENT_S else MOVING
        return Standstill(*who, doing, None if doing == MOVING else quiet_s)
    stack = trainer.stacks.stack(note.stack, process)
    return Standstill(
        *who,
        _DOING.get(note.activity, IN_LOOP_CODE) if loader is None else _WORKING.get(note.stage, IDLE),
        now - note.since * NANOSECOND,
        note.blocked_on,
        where(stack),
        list(stack),
        [list(trainer.stacks.stack(number, process)) for number in note.other_threads],
        None if loader is None else len(log.rows(BATCHES)),
    )
