"""Single waits: the longest of a run, and the batch that each was a wait for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.job_clock import JobClock
from unstall.analysis.ledger import LOADING, Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.slices import highest_in_slices, in_parts, phases
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Columns

# A bucket's own worst wait is shown only if it is this share of the worst of all.
_NOTABLE_SHARE = 0.1
_SMALLEST_SHARE = 0.02  # and no wait shorter than this is


@dataclass(frozen=True, eq=False)
class Stall:
    """Its instants are on the trainer's clock."""

    trainer: Trainer
    start: float
    end: float
    bucket: Bucket
    lost_s: float

    @property
    def step(self) -> int:
        """The step that it held up, from 1."""
        steps = self.trainer.steps
        return min(int(np.searchsorted(steps.end, self.end)) + 1, len(steps))

    def awaited(self) -> tuple[Loader, Columns] | None:
        """The loader, and as one row the pull that lost the most in this stall."""
        found = []
        for loader in self.trainer.loaders if self.bucket in LOADING else ():
            pulls = loader.pulls
            pulls = pulls[(pulls.start < self.end) & (pulls.end > self.start) & pulls.is_outermost]
            if len(pulls):
                found.append((loader, pulls[np.argmax(pulls.lost, keepdims=True)]))
        return max(found, key=lambda each: float(each[1].lost[0]), default=None)


def longest_waits(job: Job, clock: JobClock, slices: int) -> Columns:
    """The longest wait of any rank in each slice: start and end on the job's clock, bucket, lost, and `trainer`."""

    def longest(waits: Columns) -> Columns:
        # Ranks that wait for a late one wait as long as it does, and say nothing of why.
        blame = np.where(waits.bucket == Bucket.peers, waits.lost / 2, waits.lost)
        return waits[highest_in_slices(waits.start, blame, clock.length, slices)]

    parts = []
    for number, trainer in enumerate(job.trainers):
        zero = clock.zero(trainer.log)
        for waits in map(phases, in_parts(trainer.timeline)):
            waits = waits[waits.lost > 0]
            waits = longest(waits.replace(start=waits.start - zero, end=waits.end - zero))
            parts.append(waits.replace(trainer=np.full(len(waits), number)))
    return longest(Columns.join(parts))


def worst_stalls(job: Job, clock: JobClock, waits: Columns, count: int) -> dict[int, Stall]:
    """By row of `waits`, the longest first. Each kind of wait that matters has one, however many are longer."""
    order = np.argsort(-waits.lost, kind="stable")
    of_each_kind = order[np.sort(np.unique(waits.bucket[order], return_index=True)[1])]
    notable = of_each_kind[waits.lost[of_each_kind] >= _NOTABLE_SHARE * waits.lost.max(initial=0)]
    order = order[waits.lost[order] >= _SMALLEST_SHARE * waits.lost.max(initial=0)]
    by_step: dict[int, tuple[int, Stall]] = {}  # one timeline shows all the waits of a step
    for row in [*notable.tolist(), *order.tolist()]:
        if len(by_step) < count:
            trainer = job.trainers[waits.trainer[row]]
            zero, bucket = clock.zero(trainer.log), Bucket(waits.bucket[row])
            stall = Stall(trainer, waits.start[row] + zero, waits.end[row] + zero, bucket, float(waits.lost[row]))
            by_step.setdefault(stall.step, (row, stall))
    return dict(sorted(by_step.values(), key=lambda item: -item[1].lost_s))
