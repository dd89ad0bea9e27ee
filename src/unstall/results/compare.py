"""Before and after. Field names are the keys of `compare --json`."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unstall.analysis.host.usage import cores_used
from unstall.analysis.job import Job
from unstall.analysis.ranks.configuration import Difference, configuration_of, differences
from unstall.analysis.ranks.failure import Failure
from unstall.diagnosis import thresholds
from unstall.diagnosis.comparison.disturbance import disturbed_share
from unstall.diagnosis.comparison.matching import Match, Run, match, steady_speedup
from unstall.diagnosis.comparison.noise import margin_of_difference, margin_of_ratio
from unstall.errors import UnstallError
from unstall.results.findings import Finding
from unstall.results.report import Report, make_report
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.timeline.table import Array


class Unmatched(str, enum.Enum):
    """Why the two sides' training work cannot be set equal."""

    DEVICE = "device"
    NO_TRAINING = "no_training"
    BATCH_SIZE = "batch_size"
    SAMPLE_SIZE = "sample_size"
    LENGTH = "length"


@dataclass(frozen=True)
class Side:
    runs: list[str]
    work: float  # the units that a run trained on, over all ranks
    per_s: float  # units a second by the wall clock, in the work that is compared
    loop_s: float
    waiting_share: float | None
    disturbed_share: float  # of the loop, that other programs or a virtual machine's host took
    device: str
    failure: Failure | None


@dataclass(frozen=True)
class CategoryChange:
    """Milliseconds on the host for one unit."""

    before_ms: float
    after_ms: float
    low_ms: float  # the interval of after minus before
    high_ms: float


@dataclass(frozen=True)
class Comparison:
    verdict: str  # "faster", "slower", "same" or "inconclusive"
    speedup: float | None  # None where a device that cannot be timed may have finished long after the host
    low: float | None
    high: float | None
    unit: str  # of training work: "sample", or "step" where samples are unknown
    compared_work: float | None  # the first this many units, if the runs' lengths differ
    unmatched: Unmatched | None  # then the verdict is "inconclusive"
    before: Side
    after: Side
    buckets: dict[str, CategoryChange]
    findings_gone: list[Finding]
    findings_new: list[Finding]
    findings_kept: list[Finding]  # as they are after
    differences: list[Difference]

    def is_slower_than(self, share: float) -> bool:
        """By more than this share of the time before, and not by noise."""
        return self.verdict == "slower" and self.speedup is not None and 1 / self.speedup - 1 > share


def compare(before: list[Job], after: list[Job]) -> Comparison:
    """By wall time for the same training work, whatever else the runs did meanwhile."""
    old, new = ([make_report(job) for job in jobs] for jobs in (before, after))
    old_runs, new_runs = ([Run.of(job) for job in jobs] for jobs in (before, after))
    for run in old_runs + new_runs:
        if not run.amount("step"):
            raise UnstallError(f"{run.job.name} holds no finished step, so there is nothing to compare.")
    unit = "sample" if all(run.knows("sample") for run in old_runs + new_runs) else "step"
    matched = match(old_runs, new_runs, unit)
    busy = np.mean([min(1, cores_used(job.lead)) for job in before + after])
    old_side, new_side = _side(old_runs, old, matched.before, unit), _side(new_runs, new, matched.after, unit)
    steadily_disturbed = min(old_side.disturbed_share, new_side.disturbed_share)
    noise = (
        thresholds.NOISE_ASLEEP
        + thresholds.NOISE_ON_CPU * float(busy) ** 2
        + thresholds.NOISE_OF_A_DISTURBANCE * steadily_disturbed
    )
    spread = 1 + margin_of_ratio(matched.before.sum(axis=2), matched.after.sum(axis=2), noise)
    # The side that was disturbed more may have been faster by that much.
    low = matched.speedup / spread * _undisturbed(old_side.disturbed_share - steadily_disturbed)
    high = matched.speedup * spread / _undisturbed(new_side.disturbed_share - steadily_disturbed)
    verdict = _verdict(low, high)
    doubts = _other_readings(old_runs, new_runs, matched)
    unmatched, other = next(((why, each) for why, each in doubts if _contradicts(verdict, each)), (None, None))
    if len({rank.trains for run in old_runs + new_runs for rank in run.ranks[:1]}) > 1:
        unmatched = Unmatched.NO_TRAINING
    old_findings, new_findings = _usual_findings(old), _usual_findings(new)
    if not (is_timed := all(job.is_timed for job in before + after)):
        unmatched = Unmatched.DEVICE
        old_findings = new_findings = {}  # a finding that cannot be seen has not gone
    return Comparison(
        "inconclusive" if unmatched else verdict,
        matched.speedup if is_timed else None,
        min(low, other or low) if is_timed else None,
        max(high, other or high) if is_timed else None,
        unit,
        matched.amount,
        unmatched,
        old_side,
        new_side,
        {
            category.name: _change(
                matched.before[..., category],
                matched.after[..., category],
                noise if category in MODEL_CATEGORIES else thresholds.NOISE_OF_A_WAIT,
            )
            for category in Category
        },
        [found for key, found in old_findings.items() if key not in new_findings],
        [found for key, found in new_findings.items() if key not in old_findings],
        [found for key, found in new_findings.items() if key in old_findings],
        differences(*(configuration_of(jobs[0], jobs[0].ranks[0]) for jobs in (before, after))),
    )


def _other_readings(before: list[Run], after: list[Run], matched: Match) -> Iterator[tuple[Unmatched, float]]:
    """The speed-up by each other measure that might be the true one of the work."""
    runs = before + after
    if matched.unit == "step":  # the steps may be fewer because each is larger
        old, new = (np.mean([run.job.loop_s for run in side]) for side in (before, after))
        yield Unmatched.BATCH_SIZE, float(old / new)
    for unit in ("token", "element"):
        if all(run.knows(unit) for run in runs):
            yield Unmatched.SAMPLE_SIZE, match(before, after, unit).speedup
    if matched.amount is not None:
        yield Unmatched.LENGTH, steady_speedup(before, after, matched.unit)


def _contradicts(verdict: str, speedup: float) -> bool:
    return (verdict == "faster" and speedup < 1) or (verdict == "slower" and speedup > 1)


def _verdict(low: float, high: float) -> str:
    if low > 1 or high < 1:
        return "faster" if low > 1 else "slower"
    return "same" if low > 1 / (1 + thresholds.SAME_WITHIN) and high < 1 + thresholds.SAME_WITHIN else "inconclusive"


def _undisturbed(disturbed_share: float) -> float:
    return max(1 - disturbed_share, 0.1)


def _side(runs: list[Run], reports: list[Report], blocks: Array, unit: str) -> Side:
    shares = [report.waiting_share for report in reports if report.waiting_share is not None]
    return Side(
        [report.run for report in reports],
        float(np.mean([run.amount(unit) for run in runs])),
        float(1 / blocks.sum(axis=2).mean()),
        float(np.mean([report.loop_s for report in reports])),
        float(np.mean(shares)) if len(shares) == len(reports) else None,
        float(np.mean([disturbed_share(run.job) for run in runs])),
        next((report.device for report in reports if report.waiting_share is None), reports[0].device),
        next((report.failure for report in reports if report.failure), None),
    )


def _change(before: Array, after: Array, noise: float) -> CategoryChange:
    old, new, margin = float(before.mean()), float(after.mean()), margin_of_difference(before, after, noise)
    return CategoryChange(*(seconds * 1000 for seconds in (old, new, new - old - margin, new - old + margin)))


def _usual_findings(reports: list[Report]) -> dict[tuple[str, str | None], Finding]:
    """Those that at least half of the runs have."""
    each = [{(found.cause, found.loader): found for found in report.findings} for report in reports]
    merged = {key: found for findings in each for key, found in findings.items()}
    return {key: found for key, found in merged.items() if 2 * sum(key in findings for findings in each) >= len(each)}
