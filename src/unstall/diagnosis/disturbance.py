"""How much of a run's time went to things outside the job, which another run may not meet."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.analysis.trainer import Trainer
from unstall.simulation.processors import SMALLEST_NEIGHBOUR_CORES, processors_of


def disturbed_share(job: Job) -> float:
    """Of the loop. Ranks go at the pace of the slowest, so it is that of the worst."""
    return max(_disturbed_share(job, trainer) for trainer in job.ranks_in_detail)


def _disturbed_share(job: Job, trainer: Trainer) -> float:
    processors = processors_of(job, trainer)
    host, queued = processors.host, processors.use.run_queue
    if host.foreign_cores < SMALLEST_NEIGHBOUR_CORES:
        return host.stolen_share
    # A worker's wait for a core matters only as far as the trainer waits for the worker.
    queued += sum(loader.lost_s * loader.queued_share for loader in trainer.loaders if len(loader.workers))
    return host.stolen_share + queued / trainer.loop_s * host.foreign_cores / (host.busy_cores or 1)
