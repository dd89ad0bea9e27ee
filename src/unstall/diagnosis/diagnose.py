"""The whole diagnosis of a job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.caveats import caveats
from unstall.diagnosis.hazards import find_hazards
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.diagnosis.runner import Attributed, attribute
from unstall.messages import Message, message
from unstall.timeline.codes import Category
from unstall.timeline.table import Floats


@dataclass(frozen=True)
class Diagnosis:
    threshold: float
    findings: list[Attribution]
    minor: list[Attribution]
    unattributed: dict[int, Floats]  # for each rank that was diagnosed, the lost seconds that are left by category
    hazards: list[FoundHazard]
    notes: list[Message]


def diagnose(job: Job, threshold: float = thresholds.FINDING_SHARE) -> Diagnosis:
    """`threshold` is the share of the loop that a cause must lose to be a finding."""
    attributed = attribute(job)
    finding_s, minor_s = (
        max(thresholds.SMALLEST_LOSS_S, share * job.loop_s)
        for share in (threshold, min(threshold, thresholds.MINOR_SHARE))
    )
    recurring = [each for each in attributed.attributions if not each.is_paid_once]
    return Diagnosis(
        threshold,
        [each for each in recurring if each.lost_s >= finding_s],
        [each for each in recurring if minor_s <= each.lost_s < finding_s],
        attributed.unattributed,
        find_hazards(job),
        [*caveats(job), *_about_the_rest(job, attributed, finding_s)],
    )


def _about_the_rest(job: Job, attributed: Attributed, smallest: float) -> Iterator[Message]:
    """Waits that are as large as a finding, and are none."""
    if not attributed.unattributed:
        return
    yield from (each.title for each in attributed.attributions if each.is_paid_once and each.lost_s >= smallest)
    left = np.mean(list(attributed.unattributed.values()), axis=0)
    own_left = float(left.sum() - left[Category.peers])
    if own_left >= smallest and (unknown := {data for rank in job.ranks for data in rank.unknown}):
        yield message("note.unattributed", seconds=own_left, missing=sorted(data.name for data in unknown))
    elif own_left >= smallest:
        if left[Category.compile] >= smallest:
            yield message("paid_once.compile", seconds=float(left[Category.compile]))
        for loader in job.detailed[0].loaders:
            first = loader.next_calls[(loader.next_calls.epoch == 0) & (loader.next_calls.place == 0)]
            if (starting := float(loader.epochs.lost[0] + first.lost.sum())) >= smallest:
                yield message("paid_once.first_batch", name=loader.name, seconds=starting)
    if len(job.ranks) > 1 and job.intervals.communication_s >= smallest:
        yield message("note.communication", seconds=job.intervals.communication_s)
