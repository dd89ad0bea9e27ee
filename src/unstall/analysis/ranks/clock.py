"""One time axis for a whole job, although each host has its own monotonic clock."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import RankOverview


class JobClock:
    """Seconds since the first rank began its loop."""

    def __init__(self, job: Job) -> None:
        first = job.ranks[0]
        self._ahead: dict[str, float] = {}  # of the first rank's host
        for rank in job.ranks:
            if rank.process.host not in self._ahead:
                self._ahead[rank.process.host] = _clock_ahead(rank, first)
        self._start = min(rank.start - self._ahead[rank.process.host] for rank in job.ranks)
        self.unix_start = first.process.booted + self._start
        self.length = max(rank.end - self.zero(rank) for rank in job.ranks)

    def zero(self, rank: RankOverview) -> float:
        """The axis's start, on the clock of a rank and its workers."""
        return self._start + self._ahead[rank.process.host]


def _clock_ahead(rank: RankOverview, of: RankOverview) -> float:
    """Ranks of a group end their steps together, which is surer than their hosts' wall clocks."""
    shared = min(len(rank.first_step_ends), len(of.first_step_ends))
    if shared and rank.placement.in_group:
        return float(np.median(rank.first_step_ends[:shared] - of.first_step_ends[:shared]))
    return of.process.booted - rank.process.booted
