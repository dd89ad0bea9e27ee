"""A run's figures together with what they mean."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.loaders.storage import Storage, storage_of, waits_for_storage
from unstall.analysis.ranks.summary import RankDifference, RankSummary, rank_differences, summarise_ranks
from unstall.analysis.summary import Summary, summarise
from unstall.diagnosis.findings import find_causes
from unstall.diagnosis.hazards import find_hazards
from unstall.results.findings import Finding, Hazard
from unstall.results.hang import Hang, find_hang
from unstall.wording import duration

FINDING_SHARE = 0.10
MINOR_SHARE = 0.02
# Less than this is not worth anyone's attention, however short the loop.
SMALLEST_LOSS_S = 0.05
# In each note about a wait that a longer run has no more of.
PAID_ONCE = "paid once"


@dataclass(frozen=True)
class Report(Summary):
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
        return (self.waiting_share or 0) >= self.threshold and self.threshold * self.detailed_s < SMALLEST_LOSS_S


def make_report(job: Job, threshold: float = FINDING_SHARE) -> Report:
    """`threshold` is the share of the loop that a cause must lose to be a finding."""
    smallest = max(SMALLEST_LOSS_S, min(threshold, MINOR_SHARE) * job.loop_s)
    causes = [found for found in find_causes(job) if found.lost_s >= smallest]
    summary, hang = summarise(job), find_hang(job)
    summary.notes.extend(_paid_once(job, summary, causes, threshold * job.loop_s))
    if len(job.ranks) > 1 and (talking := job.intervals.communication_s) >= threshold * job.loop_s:
        summary.notes.append(
            f"Even the last rank to arrive spent {duration(talking)} in collectives: that is the network."
        )
    return Report(
        **vars(summary),
        threshold=threshold,
        findings=[found for found in causes if found.lost_s >= threshold * job.loop_s],
        minor=[found for found in causes if found.lost_s < threshold * job.loop_s],
        hazards=[*([hang.as_hazard()] if hang else []), *find_hazards(job)],
        hang=hang,
        by_rank=summarise_ranks(job) if len(job.ranks) > 1 else [],
        rank_differences=rank_differences(job),
        storage=[
            storage_of(rank, loader) for rank in job.detailed for loader in rank.loaders if waits_for_storage(loader)
        ],
    )


def _paid_once(job: Job, summary: Summary, causes: list[Finding], smallest: float) -> Iterator[str]:
    """Waits that fill a short run, and that no finding claims since a long run has no more of them."""
    if summary.lost is None or sum(summary.lost.values()) - sum(found.lost_s for found in causes) < smallest:
        return
    compiling = summary.lost["compile"] - sum(found.lost_s for found in causes if found.cause == "recompile")
    if compiling >= max(smallest, SMALLEST_LOSS_S):
        yield f"The first compile took {duration(compiling)}. It is {PAID_ONCE}, so it is no finding."
    for loader in job.detailed[0].loaders:
        first = loader.next_calls[(loader.next_calls.epoch == 0) & (loader.next_calls.place == 0)]
        if (starting := float(loader.epochs.lost[0] + first.lost.sum())) >= max(smallest, SMALLEST_LOSS_S):
            yield f"The {loader.name} loader took {duration(starting)} for its very first batch, which is {PAID_ONCE}."
