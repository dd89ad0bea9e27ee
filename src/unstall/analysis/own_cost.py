"""What the recording itself cost. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.arrays import median, without_nan
from unstall.analysis.growth import growth_by
from unstall.analysis.job import Job
from unstall.analysis.ledger import profiling_s
from unstall.analysis.trainer import Trainer
from unstall.store.reader import rows_of
from unstall.store.tables import HOOK_TIMES, USAGE


@dataclass(frozen=True)
class OwnCost:
    """Of one rank, over the part of its loop that was recorded in detail; the bytes are the whole run's."""

    step_us: float | None  # in hooks on the training thread: the median of the steps on which they were timed
    loop_share: float | None  # those hooks, with the work for --trace and --layers
    background_cores: float | None  # the threads that sample and write, in the trainer and its workers
    disk_bytes: int


def own_cost(job: Job, trainer: Trainer) -> OwnCost:
    a_step, profiling = median(trainer.log.rows(HOOK_TIMES, trainer.thread).took), profiling_s(trainer.timeline)
    usage = rows_of(trainer.logs, USAGE)
    known = without_nan(
        growth_by(usage.process, usage.time, usage.own_cpu, len(trainer.logs), trainer.start, trainer.end)
    )
    return OwnCost(
        None if a_step is None else a_step * 1e6,
        None if a_step is None else (a_step * len(trainer.steps) + profiling) / trainer.loop_s,
        max(0.0, float(known.sum())) / trainer.loop_s if len(known) else None,
        sum(log.size for log in job.recording.logs),
    )
