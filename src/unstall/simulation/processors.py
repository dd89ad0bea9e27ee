"""The cores that a rank had, and what its training thread did with them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.machine import HostUse, cores_used, host_use
from unstall.analysis.trainer import Trainer
from unstall.simulation.scenario import Cores
from unstall.store import notes
from unstall.store.reader import ProcessLog
from unstall.store.tables import USAGE

# Less than this is the monitor, the launcher and rounding.
SMALLEST_NEIGHBOUR_CORES = 0.15
_MAX_NEIGHBOURS_A_CORE = 16


@dataclass(frozen=True)
class TrainerUse:
    """Seconds during the loop."""

    cpu: float
    run_queue: float
    other_threads_cpu: float

    @property
    def queueing(self) -> float:
        """Seconds of waiting for a core that went with each second on one."""
        return self.run_queue / self.cpu if self.cpu else 0.0


@dataclass(frozen=True)
class Processors:
    host: HostUse
    cores: Cores
    given: int  # to the job when it was launched
    other_ranks: float  # the part of `cores.neighbours` that is this job's
    use: TrainerUse


def processors_of(job: Job, trainer: Trainer) -> Processors:
    host, use = host_use(job, trainer), _trainer_use(trainer)
    own, of_workers = _affinity(trainer.logs[:1]), _affinity(trainer.logs[1:])
    given = host.allowed_cores or len(own | of_workers) or 1
    count = min(len(own | of_workers) or given, host.quota_cores or np.inf)
    ours = cores_used(trainer.logs, trainer)
    queued = use.run_queue + sum(
        float(np.nansum(loader.made.run_queue)) for loader in trainer.loaders if len(loader.workers)
    )
    # Neighbours waited for cores as we did, so more of them were runnable than ran.
    runnable = min(1 + queued / trainer.loop_s / ours if ours else 1, _MAX_NEIGHBOURS_A_CORE)
    other_ranks, foreign = (
        cores * runnable * min(1, count / given) if cores >= SMALLEST_NEIGHBOUR_CORES else 0.0
        for cores in ((host.job_cores or 0) - ours, host.foreign_cores)
    )
    cores = Cores(count, min(count, len(of_workers) or count), other_ranks + foreign)
    return Processors(host, cores, given, other_ranks, use)


def _affinity(logs: list[ProcessLog]) -> set[int]:
    return {core for log in logs if (note := log.last(notes.Affinity)) for core in note.cores}


def _trainer_use(trainer: Trainer) -> TrainerUse:
    usage = trainer.log.rows(USAGE, trainer.thread).sorted_by("time")
    inside = usage[(usage.time >= trainer.start) & (usage.time <= trainer.end)]
    # Start-up and shutdown are busy in their own way, so samples outside the loop are a last resort.
    if len(inside) > 1 and inside.time[-1] - inside.time[0] > trainer.loop_s / 2:
        usage = inside
    if len(usage) < 2 or usage.time[-1] <= usage.time[0]:
        return TrainerUse(0, 0, 0)
    cpu, queued, process, ours = (
        max(0.0, float(np.nan_to_num(total[-1] - total[0]) / (usage.time[-1] - usage.time[0]) * trainer.loop_s))
        for total in (usage.thread_cpu, usage.run_queue, usage.cpu, usage.own_cpu)
    )
    return TrainerUse(cpu, queued, max(0.0, process - cpu - ours))
