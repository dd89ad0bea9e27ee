"""The whole diagnosis of a job."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.caveats import caveats
from unstall.diagnosis.hazards import find_hazards
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.diagnosis.own_trace import with_own_trace
from unstall.diagnosis.runner import attribute
from unstall.diagnosis.unexplained import unexplained
from unstall.messages import Message


@dataclass(frozen=True)
class Diagnosis:
    threshold: float
    findings: list[Attribution]
    minor: list[Attribution]
    hazards: list[FoundHazard]
    notes: list[Message]


def diagnose(job: Job, threshold: float = thresholds.FINDING_SHARE) -> Diagnosis:
    """`threshold` is the share of the loop that a cause must lose to be a finding."""
    attributed = attribute(job)
    smallest_s = 0 if job.is_traced else thresholds.SMALLEST_LOSS_S  # a trace's times are exact
    finding_s, minor_s = (
        max(smallest_s, share * job.loop_s) for share in (threshold, min(threshold, thresholds.MINOR_SHARE))
    )
    rest = unexplained(job, attributed, minor_s)
    found, notes = with_own_trace(job, attributed.attributions)
    found = [each for each in [*found, *filter(None, [rest])] if each.lost_s >= minor_s]
    found.sort(key=lambda each: (each.is_paid_once, -each.lost_s))

    def is_finding(each: Attribution) -> bool:
        if each.changes_numerics:
            return False
        return each.lost_s >= max(finding_s, thresholds.SMALLEST_WARMUP_S * (each.is_paid_once and not job.is_traced))

    minor = [each for each in found if not is_finding(each)]
    return Diagnosis(threshold, list(filter(is_finding, found)), minor, find_hazards(job), [*caveats(job), *notes])
