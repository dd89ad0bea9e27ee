"""What a loader profile finds. Field names are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.devices.gpus import GpuUse
from unstall.analysis.loaders.tags import TagCost
from unstall.analysis.loaders.transforms import TransformCost
from unstall.analysis.statistics import Distribution
from unstall.results.findings import Finding, Hazard
from unstall.results.report import Report
from unstall.timeline.facts import Setting
from unstall.timeline.stacks import Line


@dataclass(frozen=True)
class SlowBatch:
    number: int  # among the level's measured batches, from 0
    ms: float
    worker: int | None
    samples: list[int]  # the slowest sample's index; where samples are not read one by one, all the batch's
    slowest_sample_ms: float | None


@dataclass(frozen=True)
class Outliers:
    """By the time to fetch a batch. Waits would not do: workers deliver in bursts, and a queue hides a slow batch."""

    threshold_ms: float
    count: int
    share: float  # of batches
    time_share: float
    mean_ms: float | None
    slowest: list[SlowBatch]


@dataclass(frozen=True)
class BusyLine:
    where: Line
    share: float  # of the time to fetch a batch
    on_cpu_ms: float  # a batch
    blocked_ms: float
    stack: list[Line]


@dataclass(frozen=True)
class Level:
    """One loader of a chain, while the outermost was measured. What needs a record of the fetches may be None."""

    name: str
    created_at: Line | None
    settings: dict[str, Setting | str]
    overrides: dict[str, Setting]
    batches: int
    batches_per_s: float
    samples_per_s: float | None
    wait_ms: Distribution  # in next()
    make_ms: Distribution | None  # in a worker or in next()
    own_ms: float | None  # the mean of `make_ms`, less waiting for the levels inside
    collate_ms: float | None
    outliers: Outliers | None
    tags: list[TagCost]
    transforms: list[TransformCost]
    lines: list[BusyLine] | None  # None if fetching was too brief to sample


@dataclass(frozen=True)
class LoaderProfile:
    target: str
    name: str
    seed: int | None
    step_ms: float | None
    construction_s: float
    first_batch_s: float
    warmup_batches: int
    warmup_s: float  # the first batch included
    requested_batches: int
    batches: int  # measured, as is all that follows
    ended_early: bool
    error: str | None  # what the loader raised, if that ended it
    wall_s: float
    batch_ms: Distribution  # in next()
    overhead_ms: float  # ours, a batch; left out of all times unless the loader works between next() calls
    outliers: Outliers | None  # the outermost level's
    batches_per_s: float
    samples_per_s: float | None
    bytes_per_s: float | None
    tokens_per_s: float | None
    tokens_per_batch: Distribution | None
    sequence_length: Distribution | None
    padding_share: float | None
    utilization: float | None
    findings: list[Finding] | None  # None without a step
    minor: list[Finding] | None
    hazards: list[Hazard]
    levels: list[Level]  # the outermost first
    gpus: list[GpuUse]  # the target's own if it has used one, else all of the host's
    run: str | None  # the recording, if it was kept
    notes: list[str]
    report: Report  # of the whole loop, warm-up included: hosts, spans, traces
