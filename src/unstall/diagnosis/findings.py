"""Runs every cause on every rank, and merges what they claim."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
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
from unstall.diagnosis.finding import Claim
from unstall.diagnosis.frameworks import reworded
from unstall.diagnosis.inquiry import Inquiry
from unstall.diagnosis.merging import RankClaim, as_finding, merge, ranks_to_diagnose
from unstall.diagnosis.suspect import question_loaders
from unstall.results.findings import Finding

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
    diagnosed = ranks_to_diagnose(job)
    for own in job.map(lambda rank: list(_claims_of(job, rank)), diagnosed):
        for each in own:
            claims[each.claim.cause, each.claim.loader_id].append(each)
    findings = [merge(job, each, [job.row_of(rank) for rank in diagnosed]) for each in claims.values()]
    if len(job.ranks) > 1:
        findings += [as_finding(job, claim, at_fault) for claim, at_fault in ranks.slow_rank(job)]
    return sorted(findings, key=lambda finding: -finding.lost_s)


def _claims_of(job: Job, rank: Rank) -> Iterator[RankClaim]:
    inquiry, row = Inquiry(job, rank), job.row_of(rank)
    for cause in CAUSES:
        before = inquiry.unclaimed.copy() if len(job.ranks) > 1 else None
        claims, share = [claim for claim in cause(inquiry) if claim.lost_s > 0], 1.0
        if claims and before is not None:
            taken = job.intervals.of_spans(rank, before - inquiry.unclaimed)
            share = float(taken[job.intervals.last == row].sum() / max(taken.sum(), 1e-12))
        yield from (RankClaim(row, reworded(claim, rank), share) for claim in claims)
