"""Each rank's figures, and what differs between ranks. Field names are keys of `report --json`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.ranks.configuration import loader_settings, process_configuration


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
    """A loader's settings are compared among the ranks that have it."""
    differences = _differences({rank.number: process_configuration(job, rank) for rank in job.ranks})
    loaders = {rank.number: loader_settings(rank) for rank in job.ranks}
    for name in dict.fromkeys(name for own in loaders.values() for name in own):
        has_it = {rank: {f"loader {name}": "read" if name in own else "not read"} for rank, own in loaders.items()}
        settings = {rank: own[name] for rank, own in loaders.items() if name in own}
        differences += _differences(has_it) + _differences(settings, prefix=f"{name}: ")
    return differences


def _differences(by_rank: dict[int, dict[str, str]], prefix: str = "") -> list[RankDifference]:
    differences = []
    for name in dict.fromkeys(name for found in by_rank.values() for name in found):
        numbers = defaultdict(list)
        for rank, found in by_rank.items():
            numbers[found.get(name, "-")].append(rank)
        if len(numbers) > 1:
            differences.append(RankDifference(prefix + name, dict(numbers)))
    return differences
