"""Builds the profile from the times that the loop measured and from the recording."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from unstall.analysis.devices.gpus import GpuUse, gpu_use, own_gpu
from unstall.analysis.job import analyse
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.analysis.statistics import Distribution, distribution
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.diagnose import Diagnosis, diagnose
from unstall.diagnosis.thresholds import FINDING_SHARE
from unstall.experiments.loader.levels import describe_levels, loaders_between
from unstall.experiments.loader.messages import LoopBatch, Measurement, Request
from unstall.experiments.loader.results import LoaderProfile
from unstall.results.report import report_of
from unstall.timeline.arrays import known_sum
from unstall.timeline.model import Part, Source
from unstall.timeline.table import Array
from unstall.wording import counted, percent

_NOTABLE_SHARE = 0.1
_FEW_BATCHES_A_WORKER = 5
_NOT_ABOUT_BATCHES = ("loop_code", "warmup", "unexplained")


@dataclass(frozen=True)
class _Times:
    """Of the measured batches, in seconds."""

    waits: Array
    wall: float
    busy: float  # in the simulated step
    overhead: float
    is_overhead_removed: bool


def make_profile(target: str, request: Request, seen: Measurement, run: Source) -> LoaderProfile:
    """`seen` has at least one batch."""
    first = seen.received[0]
    warmup = seen.warmup if seen.warmup < len(seen.received) else min(1, len(seen.received) - 1)
    measured = seen.received[warmup:]
    start, end = measured[0].asked, measured[-1].done
    job = analyse(_only_the_loop(run, seen.pid, first.asked))
    rank = job.lead
    loaders = loaders_between(rank, start, end)
    times = _times(measured, (request.step_ms or 0) / 1e3, _works_meanwhile(rank, seen))
    wall_s = times.wall
    levels = describe_levels(rank, loaders, wall_s, [each.indices for each in measured])
    # A slow start must not push what the measured batches lose under the threshold.
    diagnosis = diagnose(job, FINDING_SHARE * min(1.0, (end - start) / job.loop_s))
    report = report_of(job, _about_the_loader(diagnosis, request))
    tokens = [each.tokens for each in measured if each.tokens is not None]
    padded = [(each.padding, each.tokens) for each in measured if each.padding is not None and each.tokens is not None]
    padding, positions = sum(pad for pad, _ in padded), sum(map(sum, padded))

    def rate(column: str) -> float | None:
        total = _total(measured, loaders[0] if loaders else None, column)
        return None if total is None else total / wall_s

    levels[:1] = [replace(level, samples_per_s=rate("samples")) for level in levels[:1]]
    profile = LoaderProfile(
        target=target,
        name=levels[0].name if levels else seen.name,
        seed=request.seed,
        step_ms=request.step_ms,
        construction_s=seen.construction_s,
        first_batch_s=first.got - first.asked,
        warmup_batches=warmup,
        warmup_s=start - first.asked,
        requested_batches=seen.batches,
        batches=len(measured),
        ended_early=len(seen.received) < seen.warmup + seen.batches,
        error=seen.error,
        wall_s=wall_s,
        batch_ms=distribution(times.waits * 1000),
        overhead_ms=times.overhead / len(measured) * 1000,
        outliers=levels[0].outliers if levels else None,
        batches_per_s=len(measured) / wall_s,
        samples_per_s=rate("samples"),
        bytes_per_s=rate("nbytes"),
        tokens_per_s=sum(tokens) / wall_s if tokens else None,
        tokens_per_batch=_distribution(tokens),
        sequence_length=_distribution([length for each in measured for length in each.lengths]),
        padding_share=padding / positions if positions else None,
        utilization=times.busy / wall_s if request.step_ms else None,
        findings=report.findings if request.step_ms else None,
        minor=report.minor if request.step_ms else None,
        hazards=report.hazards,
        levels=levels,
        gpus=_gpus(rank, start, end),
        run=None,
        notes=report.notes,
        report=report,
    )
    return replace(profile, notes=[*_cautions(profile, times), *profile.notes])


def _only_the_loop(run: Source, pid: int, since: float) -> Source:
    """Without what the script did before its loader was taken, and without any other process that it started."""
    parts = [read() for read in run.parts]
    own = [timeline for part in parts for build in part.timelines if (timeline := build()).process.pid == pid]
    timelines = [functools.partial(timeline.since, since) for timeline in own]
    part = Part(
        [each for part in parts for each in part.processes], timelines, [x for part in parts for x in part.damage]
    )
    return Source(run.name, [lambda: part])


def _works_meanwhile(rank: Rank, seen: Measurement) -> bool:
    return any(
        each.settings.num_workers
        or np.any(each.next_calls.thread != rank.timeline.thread)
        or (seen.has_helpers and not each.settings.is_dataloader)
        for each in rank.loaders
    )


def _times(measured: list[LoopBatch], step_s: float, works_meanwhile: bool) -> _Times:
    """Our own time can be taken out only if the loader stood still in it."""
    asked, got, done, hooks = np.array([(each.asked, each.got, each.done, each.overhead) for each in measured]).T
    elapsed, busy = float(done[-1] - asked[0]), float(np.minimum(done - got, step_s).sum())
    overhead = elapsed - busy - float((got - asked - hooks).sum())
    if works_meanwhile:
        return _Times(got - asked, elapsed, busy, overhead, is_overhead_removed=False)
    return _Times(got - asked - hooks, elapsed - overhead, busy, overhead, is_overhead_removed=True)


def _about_the_loader(diagnosis: Diagnosis, request: Request) -> Diagnosis:
    """The loop's code is ours, its start is given apart, and with no step every loader keeps it waiting."""

    def kept(findings: list[Attribution]) -> list[Attribution]:
        return [each for each in findings if request.step_ms and each.cause not in _NOT_ABOUT_BATCHES]

    notes = [note for note in diagnosis.notes if note.key != "note.profiling"]
    findings, minor = kept(diagnosis.findings), kept(diagnosis.minor)
    return replace(diagnosis, threshold=FINDING_SHARE, findings=findings, minor=minor, notes=notes)


def _gpus(rank: Rank, start: float, end: float) -> list[GpuUse]:
    monitor, own = rank.monitor, own_gpu(rank)
    return [gpu_use(monitor, gpu, start, end) for gpu in ([own] if own else monitor.gpus)] if monitor else []


def _total(measured: list[LoopBatch], loader: Loader | None, column: str) -> int | None:
    told = np.array([-1 if (count := getattr(each, column)) is None else count for each in measured])
    return known_sum(told if (told >= 0).any() or loader is None else loader.delivered_counts(column))


def _distribution(counts: list[int]) -> Distribution | None:
    return distribution(np.array(counts)) if counts else None


def _cautions(profile: LoaderProfile, times: _Times) -> Iterator[str]:
    if not times.is_overhead_removed and times.overhead > _NOTABLE_SHARE * times.wall:
        yield (
            f"Recording and looking into batches took {percent(times.overhead / times.wall)} of the time, while the "
            "loader worked on, so it may be faster than this by up to as much."
        )
    if profile.findings and profile.first_batch_s > _NOTABLE_SHARE * profile.report.loop_s:
        yield (
            f"The first batch took {percent(profile.first_batch_s / profile.report.loop_s)} of the loop that the "
            "findings cover, so a longer run would gain more than they predict."
        )
    measured = {level.name for level in profile.levels}
    for name in dict.fromkeys(each.name for each in profile.report.loaders if each.name not in measured):
        yield f"The {name} loader was read only before the measured batches: lower --warmup or raise --batches."
    for level in profile.levels:
        workers = level.settings.get("num_workers")
        if isinstance(workers, int) and workers > 1 and level.batches < _FEW_BATCHES_A_WORKER * workers:
            yield (
                f"{level.name} gave only {counted(level.batches, 'batch', 'batches')} from {workers} workers, "
                "which deliver in bursts, so its rates are rough: raise --batches."
            )
