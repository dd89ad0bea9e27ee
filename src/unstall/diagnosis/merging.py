"""From what each rank lost to what the job lost: only what delayed the rank that the others waited for."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import RankOverview
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Gain
from unstall.messages import message

_HOSTS_NAMED = 8
# The range of a saving that another rank limits, as shares of that limit.
_LIKELY_LEAST_MOST = (1, 0.85, 1.05)


@dataclass(frozen=True)
class RankAttribution:
    row: int  # among the job's ranks
    attribution: Attribution
    decisive_share: float  # of its time that fell in sync intervals in which this rank was last


def ranks_to_diagnose(job: Job) -> list[RankOverview]:
    """Every rank that is late, however many there are. A few stand for the rest, which all lose about the same."""
    own = np.array([rank.own_lost_s for rank in job.ranks])
    usual = np.percentile(own, thresholds.USUAL_PERCENTILE, method="lower")
    is_late = own >= usual + thresholds.LATE_SHARE * job.loop_s
    others = np.flatnonzero(~is_late)
    chosen = {*np.flatnonzero(is_late).tolist(), *(job.row_of(rank) for rank in job.detailed)}
    if chosen.isdisjoint(others.tolist()):
        chosen.update(others[:: -(-len(others) // thresholds.USUAL_RANKS) or 1].tolist())
    return [job.ranks[row] for row in sorted(chosen)]


def merged(job: Job, found: list[RankAttribution], diagnosed: list[RankOverview]) -> list[Attribution]:
    """One for each cause and loader."""
    groups = defaultdict(list)
    for each in found:
        groups[each.attribution.cause, each.attribution.loader_id].append(each)
    return [_merge(job, group, [job.row_of(rank) for rank in diagnosed]) for group in groups.values()]


def _merge(job: Job, group: list[RankAttribution], diagnosed: list[int]) -> Attribution:
    worst = max((each.attribution for each in group), key=lambda each: each.lost_s)
    at_fault = [each for each in group if each.attribution.lost_s >= thresholds.AT_FAULT_SHARE * worst.lost_s]
    rows = [each.row for each in (group if worst.is_shared else at_fault)]
    if len(job.ranks) > 1:
        rows = _with_ranks_alike(job, rows, diagnosed)
    if len(job.ranks) > 1 and not worst.is_shared:
        lost = sum(each.attribution.lost_s * each.decisive_share for each in group) * _beyond_diagnosed(job, diagnosed)
        gain = worst.fix.gain
        # A bound must allow for the same fix on every rank that has the cause, however little it loses there.
        also = [each.row for each in group] if job.is_traced and gain and gain.is_upper_bound else []
        worst = _for_the_job(job, worst, rows, also, lost)
    profile = Profile(each.attribution.profile for each in at_fault)
    return dataclasses.replace(worst, profile=profile, ranks=sorted({job.ranks[row].number for row in rows}))


def _beyond_diagnosed(job: Job, diagnosed: list[int]) -> float:
    """Ranks that were not diagnosed are taken to be late for the same causes."""
    decisive = job.intervals.at_last(job.intervals.lost)
    seen = decisive[np.isin(job.intervals.last, diagnosed)].sum()
    return float(decisive.sum() / seen) if seen > 0 else 1.0


def _with_ranks_alike(job: Job, rows: list[int], diagnosed: list[int]) -> list[int]:
    """If all the diagnosed ranks are at fault, so are the others that lose as much."""
    if len(set(rows)) < len(diagnosed):
        return rows
    lost = job.intervals.lost.sum(axis=1)
    return sorted({*rows, *np.flatnonzero(lost >= thresholds.AT_FAULT_SHARE * lost.max()).tolist()})


def _for_the_job(job: Job, worst: Attribution, rows: list[int], also_mended: list[int], lost: float) -> Attribution:
    intervals, evidence, gain = job.intervals, list(worst.evidence), worst.fix.gain
    own, is_other = intervals.lost + intervals.busy, ~np.isin(np.arange(len(job.ranks)), rows)
    # Once these ranks are mended, the job goes at the pace of the slowest of the rest.
    stays = is_other & ~np.isin(np.arange(len(job.ranks)), also_mended)
    slack = float((own.max(axis=0) - own[stays].max(axis=0)).sum()) if stays.any() else np.inf
    if intervals.waiting[is_other].any():
        evidence.append(message("ranks.others_wait", seconds=float(intervals.waiting[is_other].sum(axis=1).mean())))
    if lost > thresholds.ROTATES_FROM * worst.lost_s:
        evidence.append(message("ranks.in_turn", seconds=worst.lost_s))
    if gain is not None:
        savings = [
            min(saved * lost / worst.lost_s, slack * share)
            for saved, share in zip(gain.savings(job.loop_s), _LIKELY_LEAST_MOST, strict=True)
        ]
        gain = Gain.at_most(job.loop_s, savings[0]) if gain.is_upper_bound else Gain.from_savings(job.loop_s, *savings)
    return dataclasses.replace(worst, lost_s=lost, evidence=evidence, fix=dataclasses.replace(worst.fix, gain=gain))


def with_hosts(job: Job, found: Attribution) -> Attribution:
    """Says so if the ranks at fault are exactly those of some hosts."""
    hosts, ranks = {rank.number: rank.process.host for rank in job.ranks}, set(found.ranks)
    theirs = {hosts[rank] for rank in ranks}
    if theirs == set(hosts.values()) or any(host in theirs and rank not in ranks for rank, host in hosts.items()):
        return found
    evidence = message("ranks.on_hosts", hosts=sorted(theirs)[:_HOSTS_NAMED], ranks=sorted(ranks))
    return dataclasses.replace(found, evidence=[*found.evidence, evidence])
