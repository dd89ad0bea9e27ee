"""A rank is late in its own compute, and the others wait for it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.arrays import count_before, is_among, sum_by
from unstall.analysis.job import Job
from unstall.analysis.ledger import USEFUL
from unstall.analysis.rounds import Rounds
from unstall.analysis.stacks import Profile
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Claim, Fix, Gain
from unstall.store.columns import Array
from unstall.wording import counted, duration, percent, ranks_named

# A rank that is slower on average by this share of the loss is a slow rank; less, and lateness rotates.
STEADY_SHARE = 0.5
STRONG_CORRELATION = 0.5


def slow_rank(job: Job) -> Iterator[tuple[Claim, list[int]]]:
    """With the ranks at fault. Only waits for peers are claimed, which no other cause takes."""
    rounds = job.rounds
    waited = rounds.peers.max(axis=0) - rounds.at_last(rounds.peers)

    def lost_against(usual: Array) -> float:
        return float((rounds.at_last(rounds.busy) - usual).clip(0, waited).sum())

    lost = lost_against(np.percentile(rounds.busy, 25, axis=0, method="lower"))
    if lost <= 0:
        return
    totals = rounds.busy.sum(axis=1)
    typical = int(np.argsort(totals)[(len(totals) - 1) // 4])
    excess = totals - totals[typical]
    if excess.max() >= STEADY_SHARE * lost:
        slow = [job.trainers[row] for row in np.flatnonzero(excess >= STEADY_SHARE * excess.max())]
        worst = job.trainers[int(excess.argmax())]
        yield (
            _steady(job, worst, job.trainers[typical], slow, min(lost, float(excess.max()))),
            [each.rank for each in slow],
        )
    else:
        yield _rotating(job, lost_against(rounds.busy.mean(axis=0))), [trainer.rank for trainer in job.trainers]


def _steady(job: Job, worst: Trainer, typical: Trainer, slow: list[Trainer], lost: float) -> Claim:
    phase = max(USEFUL, key=lambda bucket: worst.ledger[bucket] - typical.ledger[bucket]).name
    updates = len(job.rounds.last)
    evidence = [
        f"Rank {worst.rank} computes for {duration((worst.loop_s - worst.lost_s) / updates)} an update, and rank "
        f"{typical.rank} for {duration((typical.loop_s - typical.lost_s) / updates)}."
    ]
    evidence += [f"Most of the difference is in {phase}."] * (worst.device == "cpu")
    return Claim(
        "slow_rank",
        f"The others wait for {ranks_named([each.rank for each in slow])} to finish computing",
        lost,
        _profile_of_work(worst).beyond(_profile_of_work(typical)),
        [*evidence, *_about_lengths(job.rounds)],
        Fix(
            "Give it the same amount of work as the others, and check its device (clocks, temperature) and its cores.",
            Gain.from_saving(job.loop_s, 0.95 * lost, 0.7 * lost, lost),
        ),
    )


def _rotating(job: Job, lost: float) -> Claim:
    counts = np.bincount(job.rounds.last)
    evidence = (
        f"No rank is slow on average: none is last in more than {percent(counts.max() / counts.sum())} of the updates."
    )
    return Claim(
        "slow_rank",
        "Each update waits for whichever rank has the most to compute",
        lost,
        Profile(),
        [evidence, *_about_lengths(job.rounds)],
        Fix(
            "Give all ranks batches of like size in each step (group by length, or pack), or accumulate gradients.",
            Gain.from_saving(job.loop_s, 0.8 * lost, 0.4 * lost, lost),
            side_effects=["Grouping by length changes which samples meet in a step."],
        ),
    )


def _profile_of_work(trainer: Trainer) -> Profile:
    work = trainer.timeline[is_among(trainer.timeline.bucket, USEFUL)]
    return trainer.stacks.spread(work.start, work.end, work.end - work.start)


def _about_lengths(rounds: Rounds) -> Iterator[str]:
    """Whether a rank is late when its batches are larger."""
    sizes = np.zeros(rounds.busy.shape)
    for row, trainer in enumerate(rounds.trainers):
        used_in = count_before(rounds.ends[row], trainer.steps.time)
        for loader in trainer.tallies:
            sizes[row] += sum_by(used_in, loader.step_bytes, len(rounds.last) + 1)[:-1]
    larger, slower = ((table - table.mean(axis=0)).ravel() for table in (sizes, rounds.busy))
    if larger.any() and slower.any() and np.corrcoef(larger, slower)[0, 1] >= STRONG_CORRELATION:
        yield f"Over {counted(len(rounds.last), 'update')}, the late rank is the one with the larger batch."
