"""The rank that keeps the others waiting. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.timeline.arrays import sum_by

# Some rank is always last, so a smaller wait than this share of the loop names nobody.
_NOTICEABLE_SHARE = 0.05


@dataclass(frozen=True)
class Straggler:
    rank: int
    others_waited_s: float  # the mean over them


def straggler_of(job: Job) -> Straggler | None:
    """A collective lasts until the last rank has joined it, so that rank spends the least time there."""
    if len(job.ranks) < 2 or not job.is_timed:
        return None
    intervals, count = job.intervals, len(job.ranks)
    beyond = (intervals.waiting - intervals.at_last(intervals.waiting)).clip(min=0).sum(axis=0) / (count - 1)
    waited = sum_by(intervals.last, beyond, count)
    if waited.max() < _NOTICEABLE_SHARE * job.loop_s:
        return None
    return Straggler(job.ranks[waited.argmax()].number, float(waited.max()))
