"""How a job that is being followed is getting on."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank, RankOverview
from unstall.timeline.arrays import max_by, sum_by


@dataclass(frozen=True)
class WorkerPace:
    rank: int
    loader: str
    index: int
    batches_per_s: float
    busy_share: float  # fetching batches
    on_cpu_share: float
    slowest_batch_s: float | None


def steps_so_far(rank: RankOverview) -> int:
    """In the whole run, not just the window."""
    return rank.steps_before + rank.step_count


def since_last_step(rank: RankOverview) -> float:
    """By the process's own clock, which goes on being recorded when training hangs."""
    return max(rank.process.last_heard, rank.end) - (rank.last_step[1] if rank.last_step else rank.start)


def worker_paces(rank: Rank) -> list[WorkerPace]:
    paces = []
    for loader in rank.loaders:
        count, fetched = loader.worker_count, loader.fetched
        fetched = fetched[(fetched.end > rank.start) & (fetched.start < rank.end) & (fetched.worker < count)]
        inside = fetched.end.clip(max=rank.end) - fetched.start.clip(min=rank.start)
        parts = (np.ones(len(fetched)), inside, np.minimum(np.nan_to_num(fetched.cpu), inside))
        rate, busy, on_cpu = ((sum_by(fetched.worker, part, count) / rank.loop_s).tolist() for part in parts)
        slowest = [None if np.isnan(each) else each for each in max_by(fetched.worker, fetched.seconds, count).tolist()]
        paces += [
            WorkerPace(rank.number, loader.name, n, rate[n], busy[n], on_cpu[n], slowest[n]) for n in range(count)
        ]
    return paces
