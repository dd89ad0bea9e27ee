"""Single waits: the longest of a run, and the batch that each was a wait for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loop.slices import Phases, highest_in_slices, phases
from unstall.analysis.loop.updates import update_ends
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.timeline.codes import LOADER_CATEGORIES, Category
from unstall.timeline.table import Array, Integers

# A category's own worst wait is shown only if it is this share of the worst of all.
_NOTABLE_SHARE = 0.1
_SMALLEST_SHARE = 0.02  # and no wait shorter than this is


@dataclass(frozen=True, eq=False)
class Stall:
    """Its instants are on the rank's clock."""

    rank: Rank
    start: float
    end: float
    category: Category
    lost_s: float

    @property
    def step(self) -> int:
        """The step that it held up, from 1."""
        steps = self.rank.steps
        return min(int(np.searchsorted(steps.end, self.end)) + 1, len(steps))

    def awaited(self) -> tuple[Loader, int] | None:
        """The loader, and the row of its next() call that lost the most in this stall."""
        found = []
        for loader in self.rank.loaders if self.category in LOADER_CATEGORIES else ():
            calls = loader.next_calls
            rows = np.flatnonzero((calls.start < self.end) & (calls.end > self.start) & calls.is_outermost)
            if len(rows):
                found.append((loader, int(rows[np.argmax(calls.lost[rows])])))
        return max(found, key=lambda each: float(each[0].next_calls.lost[each[1]]), default=None)


def awaited_ranks(job: Job, rank: Rank, instants: Array) -> list[int]:
    """The rank that came last to the update that each of this rank's instants leads to."""
    last = job.intervals.last
    rows = last[np.searchsorted(update_ends(rank.spans, rank.steps), instants, side="right").clip(max=len(last) - 1)]
    return [job.ranks[row].number for row in rows.tolist()]


@dataclass(frozen=True, eq=False)
class Waits(Phases):
    """On the job's clock."""

    rank: Integers  # a row of the job's ranks


def longest_waits(job: Job, clock: JobClock, slices: int) -> Waits:
    """The longest wait of any rank in each slice."""

    def longest(waits: Waits) -> Waits:
        # Ranks that wait for a late one wait as long as it does, and say nothing of why.
        blame = np.where(waits.category == Category.peers, waits.lost / 2, waits.lost)
        return waits[highest_in_slices(waits.start, blame, clock.length, slices)]

    def of_rank(rank: Rank) -> Waits:
        waits, zero = phases(rank.spans), clock.zero(rank)
        waits = waits[waits.lost > 0]
        row = np.full(len(waits), job.row_of(rank))
        return longest(Waits(waits.start - zero, waits.end - zero, waits.category, waits.lost, row))

    return longest(Waits.join(job.map(of_rank)))


def worst_stalls(job: Job, clock: JobClock, waits: Waits, count: int) -> dict[int, Stall]:
    """By row of `waits`, the longest first. Each kind of wait that matters has one, however many are longer."""
    order = np.argsort(-waits.lost, kind="stable")
    of_each_kind = order[np.sort(np.unique(waits.category[order], return_index=True)[1])]
    notable = of_each_kind[waits.lost[of_each_kind] >= _NOTABLE_SHARE * waits.lost.max(initial=0)]
    order = order[waits.lost[order] >= _SMALLEST_SHARE * waits.lost.max(initial=0)]
    in_full = functools.cache(job.in_full)
    by_step: dict[int, tuple[int, Stall]] = {}  # one timeline shows all the waits of a step
    for row in [*notable.tolist(), *order.tolist()]:
        if len(by_step) < count:
            rank = in_full(job.ranks[waits.rank[row]])
            zero, category = clock.zero(rank), Category(waits.category[row])
            stall = Stall(rank, waits.start[row] + zero, waits.end[row] + zero, category, float(waits.lost[row]))
            by_step.setdefault(stall.step, (row, stall))
    return dict(sorted(by_step.values(), key=lambda item: -item[1].lost_s))
