"""Each rank's figures, and what differs between ranks. Field names are keys of `report --json`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.ranks.configuration import configuration_of


@dataclass(frozen=True)
class RankSummary:
    rank: int
    host: str
    steps: int
    loop_s: float
    ended: bool
    busy_s: float | None = None
    own_lost_s: float | None = None
    peers_s: float | None = None
    last_share: float | None = None  # of the updates at which the others waited for it


@dataclass(frozen=True)
class RankDifference:
    name: str
    ranks: dict[str, list[int]]  # by value


def summarise_ranks(job: Job) -> list[RankSummary]:
    last = np.bincount(job.intervals.last, minlength=len(job.ranks)) / len(job.intervals.last)
    summaries = []
    for rank, share in zip(job.ranks, last.tolist(), strict=True):
        who = rank.number, rank.process.host, rank.step_count, rank.loop_s, rank.process.ended
        times = rank.loop_s - rank.lost_s, rank.own_lost_s, rank.lost_s - rank.own_lost_s
        summaries.append(RankSummary(*who, *times, share) if job.is_timed else RankSummary(*who))
    return summaries


def rank_differences(job: Job) -> list[RankDifference]:
    each = [configuration_of(job, rank) for rank in job.ranks] if len(job.ranks) > 1 else []
    differences = []
    for name in dict.fromkeys(name for found in each for name in found):
        numbers = defaultdict(list)
        for rank, found in zip(job.ranks, each, strict=True):
            numbers[found.get(name, "-")].append(rank.number)
        if len(numbers) > 1:
            differences.append(RankDifference(name, dict(numbers)))
    return differences
