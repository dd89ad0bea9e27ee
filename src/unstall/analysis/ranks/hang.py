"""Whether a job has hung, and where each rank and worker stood."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.rank import RankOverview
from unstall.timeline.codes import Activity, Stage
from unstall.timeline.process import Position, Process
from unstall.timeline.stacks import Line, where

# Every live process writes twice a second.
SILENT_S = 2.5


class Doing(str, enum.Enum):
    """The values are those of `doing` in `report --json`. Logic and sentences go by the names."""

    NEXT = "waiting for a batch"
    ITER = "starting a loader"
    TEARDOWN = "ending a loader's workers"
    FORWARD = "in forward"
    BACKWARD = "in backward"
    UPDATE = "in the optimizer"
    SAVING = "saving"
    SYNC = "waiting for the device"
    COLLECTIVE = "waiting for other ranks"
    LOOP_CODE = "in the script's own code"
    READING = "reading a sample"
    COLLATING = "collating"
    STARTING = "starting"
    EXITING = "exiting"
    IDLE = "idle"
    SILENT = "silent"
    ENDED = "ended"
    MOVING = "getting on"

    def __str__(self) -> str:
        return self.value


IN_LOADER = frozenset({Doing.NEXT, Doing.ITER, Doing.TEARDOWN})
MAY_WAIT_FOR_OTHERS = frozenset({Doing.COLLECTIVE, Doing.SYNC, Doing.FORWARD, Doing.BACKWARD})
_OF_A_RANK = {
    Activity.NEXT: Doing.NEXT,
    Activity.ITER: Doing.ITER,
    Activity.TEARDOWN: Doing.TEARDOWN,
    Activity.FORWARD: Doing.FORWARD,
    Activity.LOSS: Doing.FORWARD,
    Activity.COMPILED: Doing.FORWARD,
    Activity.BACKWARD: Doing.BACKWARD,
    Activity.UPDATE: Doing.UPDATE,
    Activity.CHECKPOINT: Doing.SAVING,
    Activity.SYNC: Doing.SYNC,
    Activity.COLLECTIVE: Doing.COLLECTIVE,
}
_OF_A_WORKER = {
    Stage.FETCH: Doing.READING,
    Stage.COLLATE: Doing.COLLATING,
    Stage.START: Doing.STARTING,
    Stage.EXIT: Doing.EXITING,
}


@dataclass(frozen=True)
class ProcessState:
    rank: int
    pid: int
    loader: str | None  # for a worker
    doing: Doing
    for_s: float | None = None
    blocked_on: str | None = None  # the kind of a Blocker
    where: Line | None = None
    stack: list[Line] | None = None
    other_threads: list[list[Line]] | None = None
    batches_made: int | None = None


def hung_for(job: Job) -> float | None:
    """Seconds, if a rank has stalled for good and not for a rank that is still at work, such as one that saves."""
    stalls, now = [(rank, position) for rank in job.ranks if (position := _lasting_stall(rank))], _last_heard(job)
    if stalls and any(_is_at_work(rank, now[rank.process.host]) for rank in job.ranks):
        stalls = [(rank, each) for rank, each in stalls if not (rank.placement.in_group and _may_wait_for_others(each))]
    return max((rank.process.last_heard - position.since for rank, position in stalls), default=None)


def _last_heard(job: Job) -> dict[str, float]:
    """By host, the last instant at which any of its ranks was known to be alive."""
    return dict(sorted((rank.process.host, rank.process.last_heard) for rank in job.ranks))


def _may_wait_for_others(position: Position) -> bool:
    return _OF_A_RANK.get(position.activity) in MAY_WAIT_FOR_OTHERS


def _lasting_stall(rank: RankOverview) -> Position | None:
    """A process that reached its own end got over the stall, unless an exception came from that very line."""
    position, crash = _position_of(rank), rank.process.crash
    if position is None or not position.is_stalled:
        return None
    if rank.process.ended:
        return position if crash and where(crash.stack) == where(position.stack) else None
    return None if rank.exit and rank.exit.code == 0 and not rank.exit.ended else position


def _is_at_work(rank: RankOverview, now: float) -> bool:
    position = _position_of(rank)
    is_alive = not rank.process.ended and now - rank.process.last_heard <= SILENT_S
    return is_alive and (position is None or not (position.is_stalled or _may_wait_for_others(position)))


def _position_of(rank: RankOverview) -> Position | None:
    """None if it has taken a step since."""
    position = rank.process.position
    return position if position and (rank.last_step is None or position.time > rank.last_step[0]) else None


def process_states(job: Job) -> list[ProcessState]:
    """Each rank, followed by its workers."""
    found, now = [], _last_heard(job)
    for rank in job.ranks:
        found.append(_state(rank, rank.process, None, _position_of(rank), now[rank.process.host]))
        for loader in rank.loader_stats:
            found += [_state(rank, each, loader.name, each.position, now[each.host]) for each in loader.last_workers]
    return found


def _state(rank: RankOverview, process: Process, loader: str | None, at: Position | None, now: float) -> ProcessState:
    who, quiet_s = (rank.number, process.pid, loader), now - process.last_heard
    if quiet_s > SILENT_S or at is None:
        doing = Doing.ENDED if process.ended else Doing.SILENT if quiet_s > SILENT_S else Doing.MOVING
        return ProcessState(*who, doing, None if doing == Doing.MOVING else quiet_s)
    return ProcessState(
        *who,
        _OF_A_RANK.get(at.activity, Doing.LOOP_CODE) if loader is None else _OF_A_WORKER.get(at.stage, Doing.IDLE),
        now - at.since,
        at.blocked_on,
        where(at.stack),
        list(at.stack),
        [list(stack) for stack in at.other_threads],
        None if loader is None else process.fetches,
    )
