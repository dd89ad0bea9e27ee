"""From what each rank lost to what the job lost: only what delayed the rank that the others waited for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import RankOverview
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.finding import Claim, Gain
from unstall.results.findings import Finding
from unstall.wording import duration, listed

# A rank is at fault if it loses this share of what the worst one does.
AT_FAULT_SHARE = 0.5
ROTATES_FROM = 1.3
# A rank is late if it loses this much more of the loop than the rank at this percentile.
LATE_SHARE, USUAL_PERCENTILE = 0.02, 10
USUAL_RANKS = 4


@dataclass(frozen=True)
class RankClaim:
    row: int  # among the job's trainers
    claim: Claim
    decisive_share: float  # of its time that fell in rounds in which this rank was last


def ranks_to_diagnose(job: Job) -> list[RankOverview]:
    """Every rank that is late, however many there are. A few stand for the rest, which all lose about the same."""
    own = np.array([rank.own_lost_s for rank in job.ranks])
    is_late = own >= np.percentile(own, USUAL_PERCENTILE, method="lower") + LATE_SHARE * job.loop_s
    others = np.flatnonzero(~is_late)
    chosen = {*np.flatnonzero(is_late).tolist(), *(job.row_of(rank) for rank in job.detailed)}
    if chosen.isdisjoint(others.tolist()):
        chosen.update(others[:: -(-len(others) // USUAL_RANKS) or 1].tolist())
    return [job.ranks[row] for row in sorted(chosen)]


def merge(job: Job, claims: list[RankClaim], diagnosed: list[int]) -> Finding:
    """`diagnosed` are the rows of the ranks whose causes were worked out."""
    worst = max((each.claim for each in claims), key=lambda claim: claim.lost_s)
    at_fault = [each for each in claims if each.claim.lost_s >= AT_FAULT_SHARE * worst.lost_s]
    claim = dataclasses.replace(worst, profile=Profile(each.claim.profile for each in at_fault))
    rows = [each.row for each in at_fault]
    if len(job.ranks) > 1:
        rows = _with_ranks_alike(job, rows, diagnosed)
        lost = sum(each.claim.lost_s * each.decisive_share for each in claims) * _beyond_detail(job, diagnosed)
        claim = _for_the_job(job, claim, rows, lost)
    return as_finding(job, claim, [job.ranks[row].number for row in rows])


def as_finding(job: Job, claim: Claim, ranks: list[int]) -> Finding:
    hottest, gain = claim.profile.hottest(), claim.fix.gain
    return Finding(
        cause=claim.cause,
        title=claim.title,
        lost_s=claim.lost_s,
        where=hottest[0].where if hottest else None,
        stack=hottest[0].stack if hottest else [],
        loader=claim.loader,
        ranks=sorted(set(ranks)),
        evidence=claim.evidence + _about_hosts(job, set(ranks)),
        fix=claim.fix.text,
        settings=claim.fix.settings,
        side_effects=claim.fix.side_effects,
        speedup=gain.speedup if gain else None,
        low=gain.low if gain else None,
        high=gain.high if gain else None,
    )


def _beyond_detail(job: Job, diagnosed: list[int]) -> float:
    """Ranks that were not looked at in detail are taken to be late for the same causes."""
    decisive = job.intervals.at_last(job.intervals.lost)
    in_detail = decisive[np.isin(job.intervals.last, diagnosed)].sum()
    return float(decisive.sum() / in_detail) if in_detail > 0 else 1.0


def _with_ranks_alike(job: Job, rows: list[int], diagnosed: list[int]) -> list[int]:
    """If all the ranks in detail are at fault, so are the others that lose as much."""
    if len(set(rows)) < len(diagnosed):
        return rows
    lost = job.intervals.lost.sum(axis=1)
    return sorted({*rows, *np.flatnonzero(lost >= AT_FAULT_SHARE * lost.max()).tolist()})


def _for_the_job(job: Job, claim: Claim, rows: list[int], lost: float) -> Claim:
    intervals, evidence, gain = job.intervals, list(claim.evidence), claim.fix.gain
    own, is_other = intervals.lost + intervals.busy, ~np.isin(np.arange(len(job.ranks)), rows)
    # Once these ranks are mended, the job goes at the pace of the slowest of the rest.
    slack = float((own.max(axis=0) - own[is_other].max(axis=0)).sum()) if is_other.any() else np.inf
    if is_other.any():
        evidence.append(
            f"The other ranks wait {duration(float(intervals.waiting[is_other].sum(axis=1).mean()))} for their peers."
        )
    if lost > ROTATES_FROM * claim.lost_s:
        evidence.append(
            f"It strikes the ranks at different steps, so the job loses more than any one ({duration(claim.lost_s)})."
        )
    if gain is not None:
        savings = (job.loop_s * (1 - 1 / each) * lost / claim.lost_s for each in (gain.speedup, gain.low, gain.high))
        gain = Gain.from_saving(
            job.loop_s, *(min(saved, slack * share) for saved, share in zip(savings, (1, 0.85, 1.05), strict=True))
        )
    return dataclasses.replace(claim, lost_s=lost, evidence=evidence, fix=dataclasses.replace(claim.fix, gain=gain))


def _about_hosts(job: Job, ranks: set[int]) -> list[str]:
    hosts = {rank.number: rank.process.host for rank in job.ranks}
    theirs = sorted({hosts[rank] for rank in ranks})
    if len(theirs) == len(set(hosts.values())) or any(
        host in theirs and rank not in ranks for rank, host in hosts.items()
    ):
        return []
    return [
        f"Only the ranks on {', '.join(theirs[:8])} have this ({listed(sorted(ranks))}): look at what differs there."
    ]
