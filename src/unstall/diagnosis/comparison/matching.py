"""Finds the same training work in two sets of runs, and the wall time that each took for it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.devices.time import device_steps
from unstall.analysis.job import Job
from unstall.analysis.loop.work import Work, finished_at, work_of
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.timeline.arrays import sum_by
from unstall.timeline.codes import Category
from unstall.timeline.table import Array

BLOCKS = 10
_PLURALS = {"sample": "samples", "token": "tokens", "element": "elements", "step": "steps"}


@dataclass(frozen=True, eq=False)
class Run:
    job: Job
    ranks: list[Work]  # those that are read in detail, which stand for all

    @classmethod
    def of(cls, job: Job) -> Run:
        return cls(job, [work_of(rank) for rank in job.detailed])

    def knows(self, unit: str) -> bool:
        return any(self.by_step(unit))

    def by_step(self, unit: str) -> Iterator[tuple[Work, Array]]:
        """Each rank that counts. Where only some have a loader, the others get their batches from those."""
        loading = [rank for rank in self.ranks if rank.has_loader and unit != "step"]
        amounts = ((rank, getattr(rank, _PLURALS[unit])) for rank in loading or self.ranks)
        return ((rank, each) for rank, each in amounts if each is not None and each.any())

    def amount(self, unit: str) -> float:
        """Over all ranks, also those whose files are not here. The parts of one model share their samples."""
        counted = list(self.by_step(unit))
        parts = len({work.rank.data_parallel_group for work, _ in counted}) or 1
        in_detail = sum(float(each.sum()) for _, each in counted) / parts
        return in_detail * self.job.ranks[0].world_size / len(self.ranks)


@dataclass(frozen=True)
class Match:
    unit: str
    amount: float | None  # the work that is compared, if that is not all of every run
    before: Array  # seconds a unit, by run, block of work and category
    after: Array

    @property
    def speedup(self) -> float:
        return float(self.before.sum(axis=2).mean() / self.after.sum(axis=2).mean())


def match(before: list[Run], after: list[Run], unit: str) -> Match:
    """Runs of different lengths are cut to the shortest, so that what is paid once weighs the same in each."""
    amounts = [run.amount(unit) for run in before + after]
    cut = None if max(amounts) <= (1 + thresholds.SAME_AMOUNT) * min(amounts) else min(amounts)
    return Match(unit, cut, *(np.array([_blocks(run, unit, cut) for run in side]) for side in (before, after)))


def steady_speedup(before: list[Run], after: list[Run], unit: str) -> float:
    """Over all of each run but its first steps, which pay for compiling and for starting workers."""
    old, new = (float(np.mean([_steady_seconds(run, unit) for run in side])) for side in (before, after))
    return old / new


def _steady_seconds(run: Run, unit: str) -> float:
    seconds = []
    for work, amounts in run.by_step(unit):
        done = np.cumsum(amounts) / amounts.sum()
        step = int(np.searchsorted(done, 1 / BLOCKS))
        left_s = work.rank.end - finished_at(work.rank, step)
        seconds.append(left_s / (1 - done[step]) if done[step] < 1 and left_s > 0 else work.rank.loop_s)
    return float(np.mean(seconds)) / run.amount(unit)


def _blocks(run: Run, unit: str, cut: float | None) -> Array:
    """The mean over ranks."""
    amount = run.amount(unit)
    share = None if cut is None else cut / amount
    return np.asarray(np.mean([_rank_blocks(*each, share) for each in run.by_step(unit)], axis=0) / amount)


def _own_start(rank: Rank) -> float:
    """A trace may open with work that was launched before it, which belongs to none of its steps."""
    steps = (device_steps(rank, device) for device in rank.timeline.devices if device.shows_gaps)
    return max((float(each.start[0]) for each in steps if each.seconds.sum() > 0), default=rank.start)


def _rank_blocks(work: Work, amounts: Array, share: float | None) -> Array:
    """The seconds that all of its work would take at the pace of each tenth of its first `share`, by category."""
    rank, spans = work.rank, work.rank.spans
    done = np.cumsum(amounts) / amounts.sum()
    last = len(done) - 1 if share is None else min(len(done) - 1, int(np.searchsorted(done, share - 1e-9)))
    end = rank.end if share is None else finished_at(rank, last)
    start = _own_start(rank)
    seconds = spans.end.clip(start, end) - spans.start.clip(start, end)
    step = np.searchsorted(rank.steps.end, spans.start, side="right").clip(max=last)
    begun = np.append(0, done[:-1]) / done[last]
    block = (begun * BLOCKS + 1e-9).astype(int).clip(max=BLOCKS - 1)[step]
    # Evaluating and saving come when the script says. They count in full, but where they fall is not noise.
    block[~work.steps[step] | (spans.category == Category.checkpoint)] = BLOCKS
    cells = (BLOCKS + 1) * len(Category)
    table = sum_by(block * len(Category) + spans.category, seconds, cells).reshape(BLOCKS + 1, len(Category))
    return np.asarray((table[:BLOCKS] * BLOCKS + table[BLOCKS]) / done[last])
