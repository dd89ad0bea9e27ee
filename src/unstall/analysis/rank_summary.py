"""Each rank's figures, and what differs between ranks. Field names are keys of `report --json`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from unstall.analysis.circumstances import circumstances
from unstall.analysis.job import Job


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
    last_share: float | None = None  # of the rounds in which the others waited for it


@dataclass(frozen=True)
class RankDifference:
    name: str
    ranks: dict[str, list[int]]  # by value


def summarise_ranks(job: Job) -> list[RankSummary]:
    last = np.bincount(job.rounds.last, minlength=len(job.trainers)) / len(job.rounds.last)
    summaries = []
    for trainer, share in zip(job.trainers, last.tolist(), strict=True):
        who = trainer.rank, trainer.log.process.host, len(trainer.steps), trainer.loop_s, trainer.log.ended
        times = trainer.loop_s - trainer.lost_s, trainer.own_lost_s, trainer.lost_s - trainer.own_lost_s
        summaries.append(RankSummary(*who, *times, share) if job.is_timed else RankSummary(*who))
    return summaries


def rank_differences(job: Job) -> list[RankDifference]:
    each = [circumstances(job, trainer) for trainer in job.trainers] if len(job.trainers) > 1 else []
    differences = []
    for name in dict.fromkeys(name for found in each for name in found):
        ranks = defaultdict(list)
        for trainer, found in zip(job.trainers, each, strict=True):
            ranks[found.get(name, "-")].append(trainer.rank)
        if len(ranks) > 1:
            differences.append(RankDifference(name, dict(ranks)))
    return differences
