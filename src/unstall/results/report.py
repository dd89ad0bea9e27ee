"""A run's figures together with what they mean."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.loaders.storage import Storage, storage_of, waits_for_storage
from unstall.analysis.ranks.summary import RankDifference, RankSummary, rank_differences, summarise_ranks
from unstall.analysis.summary import Summary, summarise
from unstall.diagnosis.diagnose import Diagnosis, diagnose
from unstall.diagnosis.thresholds import FINDING_SHARE, SMALLEST_LOSS_S
from unstall.results.findings import Finding, Hazard
from unstall.results.hang import Hang, find_hang
from unstall.results.wording import say_each


@dataclass(frozen=True)
class Report(Summary):
    notes: list[str]
    threshold: float
    findings: list[Finding]
    minor: list[Finding]
    hazards: list[Hazard]
    hang: Hang | None
    by_rank: list[RankSummary]
    rank_differences: list[RankDifference]
    storage: list[Storage]

    @property
    def is_too_short(self) -> bool:
        """Whether a cause could lose the threshold's share of the loop, and still be too small to report."""
        if self.is_traced:  # its times are exact
            return False
        return (self.waiting_share or 0) >= self.threshold and self.threshold * self.detailed_s < SMALLEST_LOSS_S


def make_report(job: Job, threshold: float = FINDING_SHARE) -> Report:
    """`threshold` is the share of the loop that a cause must lose to be a finding."""
    return report_of(job, diagnose(job, threshold))


def report_of(job: Job, diagnosis: Diagnosis) -> Report:
    hang = find_hang(job)
    return Report(
        **vars(summarise(job)),
        notes=say_each(diagnosis.notes),
        threshold=diagnosis.threshold,
        findings=list(map(Finding.of, diagnosis.findings)),
        minor=list(map(Finding.of, diagnosis.minor)),
        hazards=[*([hang.as_hazard()] if hang else []), *map(Hazard.of, diagnosis.hazards)],
        hang=hang,
        by_rank=summarise_ranks(job) if len(job.ranks) > 1 else [],
        rank_differences=rank_differences(job),
        storage=[
            storage_of(rank, loader) for rank in job.detailed for loader in rank.loaders if waits_for_storage(loader)
        ],
    )
