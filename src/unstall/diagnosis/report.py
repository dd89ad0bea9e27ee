"""A run's figures together with what they mean."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.summary import Summary, summarise
from unstall.diagnosis.finding import Finding, Hazard
from unstall.diagnosis.findings import find_causes

FINDING_SHARE = 0.10
MINOR_SHARE = 0.02
# Less than this is not worth anyone's attention, however short the loop.
SMALLEST_LOSS_S = 0.05


@dataclass(frozen=True)
class Report(Summary):
    findings: list[Finding]
    minor: list[Finding]
    hazards: list[Hazard]


def make_report(job: Job, threshold: float = FINDING_SHARE) -> Report:
    """`threshold` is the share of the loop that a cause must lose to be a finding."""
    smallest = max(SMALLEST_LOSS_S, min(threshold, MINOR_SHARE) * job.loop_s)
    causes = [found for found in find_causes(job, job.ranks_in_detail) if found.lost_s >= smallest]
    return Report(
        **vars(summarise(job)),
        findings=[found for found in causes if found.lost_s >= threshold * job.loop_s],
        minor=[found for found in causes if found.lost_s < threshold * job.loop_s],
        hazards=[],
    )
