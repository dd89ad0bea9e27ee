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
    busy_s: float
    own_lost_s: float
    peers_s: float
    last_share: float  # of the rounds in which the others waited for it
    ended: bool


@dataclass(frozen=True)
class RankDifference:
    name: str
    ranks: dict[str, list[int]]  # by value


def summarise_ranks(job: Job) -> list[RankSummary]:
    last = np.bincount(job.rounds.last, minlength=len(job.trainers)) / len(job.rounds.last)
    return [
        RankSummary(
            *(trainer.rank, trainer.log.process.host, len(trainer.steps), trainer.loop_s),
            *(trainer.loop_s - trainer.lost_s, trainer.own_lost_s, trainer.lost_s - trainer.own_lost_s),
            float(share),
            trainer.log.ended,
        )
        for trainer, share in zip(job.trainers, last, strict=True)
    ]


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
