"""Runs every cause on every rank, and merges what they claim."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from unstall.analysis.job import Job
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.causes import (
    boundaries,
    contention,
    dealing,
    device,
    interpreter,
    loop,
    making,
    prefetching,
    ranks,
)
from unstall.diagnosis.finding import Claim, Finding
from unstall.diagnosis.frameworks import reworded
from unstall.diagnosis.inquiry import Inquiry
from unstall.diagnosis.merging import RankClaim, as_finding, merge
from unstall.diagnosis.suspect import question_loaders

# Both are in the order in which they claim.
LOADER_CAUSES = (
    *boundaries.CAUSES,
    dealing.sampler,
    dealing.idle_workers,
    contention.cpu_contention,
    dealing.slow_outliers,
    dealing.handoff,
    making.row_overhead,
    making.no_workers,
    making.slow_making,
)
CAUSES: tuple[Callable[[Inquiry], Iterable[Claim]], ...] = (
    interpreter.gil_contention,
    *device.CAUSES,
    prefetching.behind_a_thread,
    functools.partial(question_loaders, causes=LOADER_CAUSES),
    *interpreter.CAUSES,
    *loop.CAUSES,
)


def find_causes(job: Job) -> list[Finding]:
    """The costliest first."""
    if not job.is_timed:
        return []
    claims: dict[tuple[str, int | None], list[RankClaim]] = defaultdict(list)
    for trainer in job.ranks_in_detail:
        for each in _claims_of(job, trainer):
            claims[each.claim.cause, each.claim.loader_id].append(each)
    findings = [merge(job, each) for each in claims.values()]
    if len(job.trainers) > 1:
        findings += [as_finding(job, claim, at_fault) for claim, at_fault in ranks.slow_rank(job)]
    return sorted(findings, key=lambda finding: -finding.lost_s)


def _claims_of(job: Job, trainer: Trainer) -> Iterator[RankClaim]:
    inquiry, row = Inquiry(job, trainer), job.trainers.index(trainer)
    for cause in CAUSES:
        before = inquiry.unclaimed.copy() if len(job.trainers) > 1 else None
        claims, share = [claim for claim in cause(inquiry) if claim.lost_s > 0], 1.0
        if claims and before is not None:
            taken = job.rounds.by_round(row, before - inquiry.unclaimed)
            share = float(taken[job.rounds.last == row].sum() / max(taken.sum(), 1e-12))
        yield from (RankClaim(row, reworded(claim, trainer), share) for claim in claims)
