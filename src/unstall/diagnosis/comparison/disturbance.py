"""How much of a run's time went to things outside the job, which another run may not meet."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
from unstall.simulation.processors import SMALLEST_NEIGHBOUR_CORES, processors_of


def disturbed_share(job: Job) -> float:
    """Of the loop. Ranks go at the pace of the slowest, so it is that of the worst."""
    return max(_disturbed_share(rank) for rank in job.detailed)


def _disturbed_share(rank: Rank) -> float:
    processors = processors_of(rank)
    host, queued = processors.host, processors.use.run_queue
    if host.foreign_cores < SMALLEST_NEIGHBOUR_CORES:
        return host.stolen_share
    # A worker's wait for a core matters only as far as the loop waits for the worker.
    queued += sum(loader.lost_s * loader.queued_share for loader in rank.loaders if len(loader.workers))
    return host.stolen_share + queued / rank.loop_s * host.foreign_cores / (host.busy_cores or 1)
