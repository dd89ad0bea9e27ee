"""Runs every cause on every rank, and merges what they claim."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

from unstall.analysis.job import Job
from unstall.analysis.stacks import Profile
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.causes import boundaries, contention, dealing, device, interpreter, loop, making
from unstall.diagnosis.finding import Claim, Finding
from unstall.diagnosis.inquiry import Inquiry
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
    functools.partial(question_loaders, causes=LOADER_CAUSES),
    *interpreter.CAUSES,
    *loop.CAUSES,
)
# A rank is at fault if it loses this share of what the worst one does.
AT_FAULT_SHARE = 0.5


def find_causes(job: Job, trainers: list[Trainer]) -> list[Finding]:
    """The costliest first."""
    claims: dict[tuple[str, str | None], list[tuple[int, Claim]]] = defaultdict(list)
    for trainer in trainers:
        inquiry = Inquiry(job, trainer)
        for claim in (claim for cause in CAUSES for claim in cause(inquiry) if claim.lost_s > 0):
            claims[claim.cause, claim.loader].append((trainer.rank, claim))
    return sorted(map(_merge, claims.values()), key=lambda finding: -finding.lost_s)


def _merge(claims: list[tuple[int, Claim]]) -> Finding:
    """Ranks wait at the same time, so the job loses what its worst rank does."""
    worst = max((claim for _, claim in claims), key=lambda claim: claim.lost_s)
    at_fault = [(rank, claim) for rank, claim in claims if claim.lost_s >= AT_FAULT_SHARE * worst.lost_s]
    hottest = Profile(claim.profile for _, claim in at_fault).hottest()
    gain = worst.fix.gain
    return Finding(
        cause=worst.cause,
        title=worst.title,
        lost_s=worst.lost_s,
        where=hottest[0].where if hottest else None,
        stack=hottest[0].stack if hottest else [],
        loader=worst.loader,
        ranks=sorted({rank for rank, _ in at_fault}),
        evidence=worst.evidence,
        fix=worst.fix.text,
        settings=worst.fix.settings,
        side_effects=worst.fix.side_effects,
        speedup=gain.speedup if gain else None,
        low=gain.low if gain else None,
        high=gain.high if gain else None,
    )
