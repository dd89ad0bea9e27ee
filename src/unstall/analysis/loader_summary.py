"""The figures of one loader and its epochs, as the report gives them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import known_sum, max_by, mean, sum_by
from unstall.analysis.loaders import SETTINGS, WAIT_PARTS, Loader, delivered_counts
from unstall.analysis.stacks import Line, where
from unstall.analysis.statistics import Spread, spread_ms
from unstall.analysis.tag_counts import tag_counts
from unstall.analysis.tags import TagCost, tag_costs
from unstall.analysis.transforms import TransformCost, transform_costs
from unstall.store.columns import Array
from unstall.store.reader import ProcessLog
from unstall.timeline.codes import Outcome
from unstall.timeline.facts import Setting

MAX_EPOCHS_LISTED = 1000
_SLOWEST_LISTED = 5
_SLOWEST_SEARCHED = 100  # batches, of which many may name one sample
_PART_NAMES = {"starting": "worker_start", "sampling": "samples", "collating": "collate"}


@dataclass(frozen=True)
class Boundary:
    """An epoch's start and end taken apart, in seconds on the host."""

    iter_s: float
    worker_ready_s: float  # after iter(), waiting for the first batch's worker to start
    first_batch_s: float
    refill_s: float  # the first batch of each other worker
    tail_s: float  # from the last batch to the end of iteration
    teardown_s: float


@dataclass(frozen=True)
class EpochSummary:
    number: int
    batches: int
    duration_s: float
    lost_s: float | None
    new_workers: int
    boundary: Boundary


@dataclass(frozen=True)
class BatchCosts:
    """Means for one batch. `fetch_ms` is samples and collation; it is also on CPU, blocked, and waiting for a core."""

    sampler_ms: float | None
    fetch_ms: float | None
    collate_ms: float | None
    on_cpu_ms: float | None
    blocked_ms: float | None
    waiting_for_core_ms: float | None
    send_ms: float | None
    receive_ms: float | None
    samples: float | None
    tensors: float | None
    bytes: float | None


@dataclass(frozen=True)
class SlowSample:
    index: int | None  # None for an iterable dataset
    ms: float
    worker: int | None


@dataclass(frozen=True)
class WorkerSummary:
    index: int
    batches: int
    on_cpu_s: float
    blocked_s: float
    waiting_for_core_s: float | None


@dataclass(frozen=True)
class LoaderSummary:
    name: str
    rank: int
    created_at: Line | None
    is_inner: bool
    settings: dict[str, Setting]
    overrides: dict[str, Setting]
    batches: int
    samples: int | None
    lost_s: float | None
    lost_to: dict[str, float] | None
    wait_ms: Spread | None
    batch: BatchCosts
    slowest_samples: list[SlowSample]
    workers: list[WorkerSummary]
    tags: list[TagCost]
    transforms: list[TransformCost]  # recorded by `unstall loader`
    epoch_count: int
    mean_boundary: Boundary
    epochs: list[EpochSummary]  # the first MAX_EPOCHS_LISTED


def summarise_loader(
    loader: Loader, rank: int, logs: Sequence[ProcessLog] = (), *, is_timed: bool = True
) -> LoaderSummary:
    """`logs` are the trainer's, which hold the tags."""
    settings, pulls, boundaries = loader.settings, loader.delivered, _boundaries(loader)
    counts = tag_counts(list(logs), loader.epochs, loader.made) if logs else {}
    lost_to = {_PART_NAMES.get(part, part): float(loader.lost_in(part).sum()) for part in WAIT_PARTS}
    lost_to["teardown"] += float(loader.teardowns.lost.sum())
    return LoaderSummary(
        name=loader.name,
        rank=rank,
        created_at=where(loader.created_at),
        is_inner=loader.is_inner,
        settings=settings_of(loader),
        overrides=settings.overrides,
        batches=len(pulls),
        samples=known_sum(delivered_counts(loader)),
        lost_s=loader.lost_s if is_timed else None,
        lost_to={"iter": float(loader.epochs.lost.sum()), **lost_to} if is_timed else None,
        wait_ms=spread_ms(pulls.end - pulls.start),
        batch=_batch_costs(loader),
        slowest_samples=slowest_samples(loader),
        workers=_workers(loader),
        tags=tag_costs(counts, loader.made),
        transforms=transform_costs(counts, loader.made),
        epoch_count=len(loader.epochs),
        mean_boundary=Boundary(*(float(part.mean()) for part in boundaries)),
        epochs=_epochs(loader, boundaries, is_timed),
    )


def settings_of(loader: Loader) -> dict[str, Setting]:
    return {name: getattr(loader.settings, name) for name in SETTINGS if loader.settings.is_dataloader}


def slowest_samples(loader: Loader) -> list[SlowSample]:
    made = loader.made
    timed = np.flatnonzero(~np.isnan(seconds := made.slowest))
    if len(timed) > _SLOWEST_SEARCHED:
        timed = timed[seconds[timed] >= np.partition(seconds[timed], -_SLOWEST_SEARCHED)[-_SLOWEST_SEARCHED]]
    made = made[timed[np.argsort(-seconds[timed], kind="stable")[:_SLOWEST_SEARCHED]]]
    found: dict[object, SlowSample] = {}
    for row in range(len(made)):
        index, worker = int(made.slowest_index[row]), int(made.worker[row])
        has_index = index >= 0 and not loader.settings.iterable
        sample = SlowSample(
            index if has_index else None, float(made.slowest[row]) * 1000, worker if worker >= 0 else None
        )
        found.setdefault(index if has_index else (row,), sample)
    return list(found.values())[:_SLOWEST_LISTED]


def _boundaries(loader: Loader) -> list[Array]:
    epochs, pulls, teardowns = loader.epochs, loader.pulls, loader.teardowns

    def by_epoch(seconds: Array) -> Array:
        return sum_by(pulls.epoch, seconds, len(epochs))

    is_end, wait = pulls.outcome == Outcome.END, pulls.end - pulls.start
    is_first = ~is_end & (pulls.place == 0)
    is_refill = ~is_end & (pulls.place > 0) & (pulls.place < epochs.workers[pulls.epoch])
    return [
        epochs.end - epochs.start,
        by_epoch(pulls.starting * is_first),
        by_epoch((wait - pulls.starting) * is_first),
        by_epoch(wait * is_refill),
        by_epoch((wait - pulls.teardown) * is_end),
        sum_by(teardowns.epoch, teardowns.end - teardowns.start, len(epochs)),
    ]


def _epochs(loader: Loader, boundaries: list[Array], is_timed: bool) -> list[EpochSummary]:
    epochs, count = loader.epochs, len(loader.epochs)
    lost = epochs.lost + sum(sum_by(rows.epoch, rows.lost, count) for rows in (loader.pulls, loader.teardowns))
    return [
        EpochSummary(
            number=row + 1,
            batches=int(epochs.batches[row]),
            duration_s=float(epochs.last_pull[row] - epochs.start[row]),
            lost_s=float(lost[row]) if is_timed else None,
            new_workers=int(epochs.workers[row]) if epochs.generation[row] == 0 else 0,
            boundary=Boundary(*(float(part[row]) for part in boundaries)),
        )
        for row in range(min(count, MAX_EPOCHS_LISTED))
    ]


def _batch_costs(loader: Loader) -> BatchCosts:
    made, pulls = loader.made, loader.delivered
    sampler = (loader.pulls.sampler.sum() + loader.epochs.sampler.sum()) / max(1, len(pulls))
    times = (made.end - made.start, made.collate, made.cpu, made.blocked, made.run_queue, made.send, pulls.receive)
    return BatchCosts(
        float(sampler) * 1000 if len(pulls) else None,
        *(mean(seconds * 1000) for seconds in times),
        *(mean(counts.astype(float)) for counts in (made.samples, made.tensors, made.nbytes)),
    )


def _workers(loader: Loader) -> list[WorkerSummary]:
    batches, count = loader.batches, loader.worker_count
    batches = batches.where(batches.worker < count)
    made = sum_by(batches.worker, batches.outcome == Outcome.BATCH, count)
    cpu, blocked, queued = (
        sum_by(batches.worker, part, count) for part in (batches.cpu, batches.blocked, batches.run_queue)
    )
    was_recorded = max_by(loader.workers.index, loader.workers.process, count) >= 0
    return [
        WorkerSummary(
            n, int(made[n]), float(cpu[n]), float(blocked[n]), None if np.isnan(queued[n]) else float(queued[n])
        )
        for n in range(count)
        if was_recorded[n]
    ]
