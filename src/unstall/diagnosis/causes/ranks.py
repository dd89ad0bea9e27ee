"""A rank is late in its own compute, and the others wait for it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices.calls import work_profile
from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.intervals import SyncIntervals
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.timeline.arrays import is_among
from unstall.timeline.codes import MODEL_CATEGORIES, WorkKind
from unstall.timeline.table import Array


def slow_rank(job: Job) -> Iterator[Attribution]:
    """It answers only for waits in collectives, which no rank's own cause does."""
    if len(job.ranks) < 2:
        return
    intervals, busy = job.intervals, job.intervals.training()
    waited = intervals.waiting.max(axis=0) - intervals.at_last(intervals.waiting)

    def lost_against(usual: Array) -> float:
        return float((intervals.at_last(busy) - usual).clip(0, waited).sum())

    lost = lost_against(np.percentile(busy, 25, axis=0, method="lower"))
    if lost <= 0:
        return
    totals = busy.sum(axis=1)
    typical = int(np.argsort(totals)[(len(totals) - 1) // 4])
    excess = totals - totals[typical]
    if excess.max() < thresholds.STEADY_SHARE * lost:
        yield _rotating(job, lost_against(busy.mean(axis=0)))
        return
    slow = [job.ranks[row].number for row in np.flatnonzero(excess >= thresholds.AT_FAULT_SHARE * excess.max())]
    worst, usual = (job.in_full(job.ranks[row]) for row in (int(excess.argmax()), typical))
    yield _steady(job, worst, usual, slow, min(lost, float(excess.max())))


def _steady(job: Job, worst: Rank, usual: Rank, slow: list[int], lost: float) -> Attribution:
    worst_s, usual_s = ((rank.loop_s - rank.lost_s) / len(job.intervals.last) for rank in (worst, usual))
    evidence = [message("slow_rank.compute", worst=worst.number, worst_s=worst_s, usual=usual.number, usual_s=usual_s)]
    if worst.device == "cpu":
        phase = max(MODEL_CATEGORIES, key=lambda category: worst.host_time[category] - usual.host_time[category])
        evidence.append(message("slow_rank.phase", phase=phase.name))
    return Attribution(
        "slow_rank",
        message("slow_rank.steady_title", ranks=slow),
        lost,
        Portion(),
        _profile_of_work(worst).beyond(_profile_of_work(usual)),
        [*evidence, *_about_lengths(job.intervals)],
        Fix(message("slow_rank.steady_fix"), Gain.at_most(job.loop_s, lost)),
        ranks=slow,
    )


def _rotating(job: Job, lost: float) -> Attribution:
    counts = np.bincount(job.intervals.last)
    return Attribution(
        "slow_rank",
        message("slow_rank.rotating_title"),
        lost,
        Portion(),
        Profile(),
        [message("slow_rank.rotates", share=counts.max() / counts.sum()), *_about_lengths(job.intervals)],
        Fix(message("slow_rank.rotating_fix"), Gain.at_most(job.loop_s, lost), [message("slow_rank.regroups")]),
        ranks=[rank.number for rank in job.ranks],
    )


def _profile_of_work(rank: Rank) -> Profile:
    if rank.timeline.traced:
        return work_profile(rank, WorkKind.COMPUTE)
    work = rank.spans[is_among(rank.spans.category, MODEL_CATEGORIES)]
    return rank.stacks.spread(work.start, work.end, work.seconds)


def _about_lengths(intervals: SyncIntervals) -> Iterator[Message]:
    """Whether a rank is late when its batches are larger."""
    larger, slower = ((table - table.mean(axis=0)).ravel() for table in (intervals.batch_bytes(), intervals.busy))
    if larger.any() and slower.any() and np.corrcoef(larger, slower)[0, 1] >= thresholds.STRONG_CORRELATION:
        yield message("slow_rank.larger_batch", updates=len(intervals.last))
