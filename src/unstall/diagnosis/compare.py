"""Before and after. Field names are the keys of `compare --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import sum_by
from unstall.analysis.circumstances import Difference, circumstances, differences
from unstall.analysis.job import Job
from unstall.analysis.ledger import USEFUL, Bucket
from unstall.analysis.machine import cores_used
from unstall.diagnosis.disturbance import disturbed_share
from unstall.diagnosis.finding import Finding
from unstall.diagnosis.noise import margin_of_difference, margin_of_ratio
from unstall.diagnosis.report import Report, make_report
from unstall.store.columns import Array

BLOCKS = 10
# How much runs of one script are assumed to differ: when they only wait, and more when they keep a core busy.
_NOISE_ASLEEP, _NOISE_ON_CPU = 0.015, 0.045
_NOISE_OF_A_DISTURBANCE = 0.25
_NOISE_OF_A_WAIT = 0.10
# An interval inside this much either way means that nothing changed.
SAME_WITHIN = 0.06


@dataclass(frozen=True)
class Side:
    runs: list[str]
    per_s: float  # units a second, by the wall clock
    loop_s: float
    waiting_share: float
    disturbed_share: float  # of the loop, that other programs or a virtual machine's host took


@dataclass(frozen=True)
class BucketChange:
    """Milliseconds on the host for one unit."""

    before_ms: float
    after_ms: float
    low_ms: float  # the interval of after minus before
    high_ms: float


@dataclass(frozen=True)
class Comparison:
    verdict: str  # "faster", "slower", "same" or "inconclusive"
    speedup: float
    low: float
    high: float
    unit: str  # "sample", or "step" where samples are unknown
    before: Side
    after: Side
    buckets: dict[str, BucketChange]
    findings_gone: list[Finding]
    findings_new: list[Finding]
    findings_kept: list[Finding]  # as they are after
    differences: list[Difference]

    def is_slower_than(self, share: float) -> bool:
        """By more than this share of the time before, and not by noise."""
        return self.verdict == "slower" and 1 / self.speedup - 1 > share


def compare(before: list[Job], after: list[Job]) -> Comparison:
    old, new = ([make_report(job) for job in jobs] for jobs in (before, after))
    by_sample = all(report.samples_per_s for report in old + new)
    old_blocks, new_blocks = (
        np.array([_blocks(job, _rate(report, by_sample)) for job, report in zip(jobs, reports, strict=True)])
        for jobs, reports in ((before, old), (after, new))
    )
    busy = np.mean([min(1, cores_used(job.trainers[0].logs, job.trainers[0])) for job in before + after])
    old_side, new_side = _side(before, old, by_sample), _side(after, new, by_sample)
    steadily_disturbed = min(old_side.disturbed_share, new_side.disturbed_share)
    noise = _NOISE_ASLEEP + _NOISE_ON_CPU * float(busy) ** 2 + _NOISE_OF_A_DISTURBANCE * steadily_disturbed
    old_total, new_total = old_blocks.sum(axis=2), new_blocks.sum(axis=2)
    speedup = float(old_total.mean() / new_total.mean())
    spread = 1 + margin_of_ratio(old_total, new_total, noise)
    # The side that was disturbed more may have been faster by that much.
    low = speedup / spread * _undisturbed(old_side.disturbed_share - steadily_disturbed)
    high = speedup * spread / _undisturbed(new_side.disturbed_share - steadily_disturbed)
    old_findings, new_findings = _usual_findings(old), _usual_findings(new)
    return Comparison(
        _verdict(low, high),
        speedup,
        low,
        high,
        "sample" if by_sample else "step",
        old_side,
        new_side,
        {
            bucket.name: _change(
                old_blocks[..., bucket], new_blocks[..., bucket], noise if bucket in USEFUL else _NOISE_OF_A_WAIT
            )
            for bucket in Bucket
        },
        [found for key, found in old_findings.items() if key not in new_findings],
        [found for key, found in new_findings.items() if key not in old_findings],
        [found for key, found in new_findings.items() if key in old_findings],
        differences(*(circumstances(jobs[0], jobs[0].trainers[0]) for jobs in (before, after))),
    )


def _rate(report: Report, by_sample: bool) -> float:
    return (report.samples_per_s or 0) if by_sample else max(report.steps, 1) / report.loop_s


def _blocks(job: Job, rate: float) -> Array:
    """Seconds a unit, by block of steps and by bucket; the mean over ranks."""
    tables = []
    for trainer in job.ranks_in_detail:
        timeline, steps = trainer.timeline, max(1, len(trainer.steps))
        block = np.searchsorted(trainer.steps.end, timeline.start, side="right").clip(max=steps - 1) * BLOCKS // steps
        seconds = sum_by(block * len(Bucket) + timeline.bucket, timeline.end - timeline.start, BLOCKS * len(Bucket))
        tables.append(seconds.reshape(BLOCKS, len(Bucket)) * BLOCKS / (trainer.loop_s * rate))
    return np.mean(tables, axis=0)  # type: ignore[no-any-return]


def _verdict(low: float, high: float) -> str:
    if low > 1 or high < 1:
        return "faster" if low > 1 else "slower"
    return "same" if low > 1 / (1 + SAME_WITHIN) and high < 1 + SAME_WITHIN else "inconclusive"


def _undisturbed(disturbed_share: float) -> float:
    return max(1 - disturbed_share, 0.1)


def _side(jobs: list[Job], reports: list[Report], by_sample: bool) -> Side:
    return Side(
        [report.run for report in reports],
        float(1 / np.mean([1 / _rate(report, by_sample) for report in reports])),
        float(np.mean([report.loop_s for report in reports])),
        float(np.mean([report.waiting_share for report in reports])),
        float(np.mean([disturbed_share(job) for job in jobs])),
    )


def _change(before: Array, after: Array, noise: float) -> BucketChange:
    old, new, margin = float(before.mean()), float(after.mean()), margin_of_difference(before, after, noise)
    return BucketChange(*(seconds * 1000 for seconds in (old, new, new - old - margin, new - old + margin)))


def _usual_findings(reports: list[Report]) -> dict[tuple[str, str | None], Finding]:
    """Those that at least half of the runs have."""
    each = [{(found.cause, found.loader): found for found in report.findings} for report in reports]
    merged = {key: found for findings in each for key, found in findings.items()}
    return {key: found for key, found in merged.items() if 2 * sum(key in findings for findings in each) >= len(each)}
