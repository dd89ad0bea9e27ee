"""A rank is late in its own compute, and the others wait for it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import Rank, RankOverview
from unstall.analysis.ranks.intervals import SyncIntervals
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.finding import Claim, Fix, Gain
from unstall.timeline.arrays import is_among
from unstall.timeline.codes import MODEL_CATEGORIES
from unstall.timeline.table import Array
from unstall.wording import counted, duration, percent, ranks_named

# A rank that is slower on average by this share of the loss is a slow rank; less, and lateness rotates.
STEADY_SHARE = 0.5
STRONG_CORRELATION = 0.5


def slow_rank(job: Job) -> Iterator[tuple[Claim, list[int]]]:
    """With the ranks at fault. Only waits for peers are claimed, which no other cause takes."""
    intervals = job.intervals
    waited = intervals.waiting.max(axis=0) - intervals.at_last(intervals.waiting)

    def lost_against(usual: Array) -> float:
        return float((intervals.at_last(intervals.busy) - usual).clip(0, waited).sum())

    lost = lost_against(np.percentile(intervals.busy, 25, axis=0, method="lower"))
    if lost <= 0:
        return
    totals = intervals.busy.sum(axis=1)
    typical = int(np.argsort(totals)[(len(totals) - 1) // 4])
    excess = totals - totals[typical]
    if excess.max() >= STEADY_SHARE * lost:
        slow = [job.ranks[row] for row in np.flatnonzero(excess >= STEADY_SHARE * excess.max())]
        worst = job.in_full(job.ranks[int(excess.argmax())])
        yield (
            _steady(job, worst, job.in_full(job.ranks[typical]), slow, min(lost, float(excess.max()))),
            [each.number for each in slow],
        )
    else:
        yield _rotating(job, lost_against(intervals.busy.mean(axis=0))), [rank.number for rank in job.ranks]


def _steady(job: Job, worst: Rank, typical: Rank, slow: list[RankOverview], lost: float) -> Claim:
    phase = max(MODEL_CATEGORIES, key=lambda category: worst.host_time[category] - typical.host_time[category]).name
    updates = len(job.intervals.last)
    evidence = [
        f"Rank {worst.number} computes for {duration((worst.loop_s - worst.lost_s) / updates)} an update, and rank "
        f"{typical.number} for {duration((typical.loop_s - typical.lost_s) / updates)}."
    ]
    evidence += [f"Most of the difference is in {phase}."] * (worst.device == "cpu")
    return Claim(
        "slow_rank",
        f"The others wait for {ranks_named([each.number for each in slow])} to finish computing",
        lost,
        _profile_of_work(worst).beyond(_profile_of_work(typical)),
        [*evidence, *_about_lengths(job.intervals)],
        Fix(
            "Give it the same amount of work as the others, and check its device (clocks, temperature) and its cores.",
            Gain.from_saving(job.loop_s, 0.95 * lost, 0.7 * lost, lost),
        ),
    )


def _rotating(job: Job, lost: float) -> Claim:
    counts = np.bincount(job.intervals.last)
    evidence = (
        f"No rank is slow on average: none is last in more than {percent(counts.max() / counts.sum())} of the updates."
    )
    return Claim(
        "slow_rank",
        "Each update waits for whichever rank has the most to compute",
        lost,
        Profile(),
        [evidence, *_about_lengths(job.intervals)],
        Fix(
            "Give all ranks batches of like size in each step (group by length, or pack), or accumulate gradients.",
            Gain.from_saving(job.loop_s, 0.8 * lost, 0.4 * lost, lost),
            side_effects=["Grouping by length changes which samples meet in a step."],
        ),
    )


def _profile_of_work(rank: Rank) -> Profile:
    work = rank.spans[is_among(rank.spans.category, MODEL_CATEGORIES)]
    return rank.stacks.spread(work.start, work.end, work.end - work.start)


def _about_lengths(intervals: SyncIntervals) -> Iterator[str]:
    """Whether a rank is late when its batches are larger."""
    sizes = intervals.batch_bytes()
    larger, slower = ((table - table.mean(axis=0)).ravel() for table in (sizes, intervals.busy))
    if larger.any() and slower.any() and np.corrcoef(larger, slower)[0, 1] >= STRONG_CORRELATION:
        yield f"Over {counted(len(intervals.last), 'update')}, the late rank is the one with the larger batch."
