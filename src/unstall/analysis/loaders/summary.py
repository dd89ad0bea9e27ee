"""The figures of one loader and its epochs, as the report gives them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import SETTINGS, Loader
from unstall.analysis.loaders.tags import TagCost, tag_costs
from unstall.analysis.loaders.transforms import TransformCost, transform_costs
from unstall.analysis.loaders.waits import WAIT_PARTS
from unstall.analysis.statistics import Spread, spread_ms
from unstall.timeline.arrays import known_sum, max_by, mean, sum_by
from unstall.timeline.codes import Outcome
from unstall.timeline.facts import Setting
from unstall.timeline.stacks import Line, where
from unstall.timeline.table import Array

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


def summarise_loader(loader: Loader, rank: int, *, is_timed: bool = True) -> LoaderSummary:
    settings, delivered, boundaries, counts = (
        loader.settings,
        loader.delivered,
        _boundaries(loader),
        loader.tag_counts(),
    )
    lost_to = {_PART_NAMES.get(part, part): float(loader.lost_in(part).sum()) for part in WAIT_PARTS}
    lost_to["teardown"] += float(loader.teardowns.lost.sum())
    return LoaderSummary(
        name=loader.name,
        rank=rank,
        created_at=where(loader.created_at),
        is_inner=loader.is_inner,
        settings=settings_of(loader),
        overrides=settings.overrides,
        batches=len(delivered),
        samples=known_sum(loader.delivered_counts()),
        lost_s=loader.lost_s if is_timed else None,
        lost_to={"iter": float(loader.epochs.lost.sum()), **lost_to} if is_timed else None,
        wait_ms=spread_ms(delivered.seconds),
        batch=_batch_costs(loader),
        slowest_samples=slowest_samples(loader),
        workers=_workers(loader),
        tags=tag_costs(counts, loader.fetched),
        transforms=transform_costs(counts, loader.fetched),
        epoch_count=len(loader.epochs),
        mean_boundary=Boundary(*(float(part.mean()) for part in boundaries)),
        epochs=_epochs(loader, boundaries, is_timed),
    )


def settings_of(loader: Loader) -> dict[str, Setting]:
    return {name: getattr(loader.settings, name) for name in SETTINGS if loader.settings.is_dataloader}


def slowest_samples(loader: Loader) -> list[SlowSample]:
    fetched = loader.fetched
    timed = np.flatnonzero(~np.isnan(seconds := fetched.slowest))
    if len(timed) > _SLOWEST_SEARCHED:
        timed = timed[seconds[timed] >= np.partition(seconds[timed], -_SLOWEST_SEARCHED)[-_SLOWEST_SEARCHED]]
    fetched = fetched[timed[np.argsort(-seconds[timed], kind="stable")[:_SLOWEST_SEARCHED]]]
    found: dict[object, SlowSample] = {}
    for row in range(len(fetched)):
        index, worker = int(fetched.slowest_index[row]), int(fetched.worker[row])
        has_index = index >= 0 and not loader.settings.iterable
        sample = SlowSample(
            index if has_index else None, float(fetched.slowest[row]) * 1000, worker if worker >= 0 else None
        )
        found.setdefault(index if has_index else (row,), sample)
    return list(found.values())[:_SLOWEST_LISTED]


def _boundaries(loader: Loader) -> list[Array]:
    epochs, next_calls, teardowns = loader.epochs, loader.next_calls, loader.teardowns

    def by_epoch(seconds: Array) -> Array:
        return sum_by(next_calls.epoch, seconds, len(epochs))

    is_end, wait = next_calls.outcome == Outcome.END, next_calls.end - next_calls.start
    is_first = ~is_end & (next_calls.place == 0)
    is_refill = ~is_end & (next_calls.place > 0) & (next_calls.place < epochs.workers[next_calls.epoch])
    return [
        epochs.end - epochs.start,
        by_epoch(loader.wait_parts.starting * is_first),
        by_epoch((wait - loader.wait_parts.starting) * is_first),
        by_epoch(wait * is_refill),
        by_epoch((wait - loader.wait_parts.teardown) * is_end),
        sum_by(teardowns.epoch, teardowns.end - teardowns.start, len(epochs)),
    ]


def _epochs(loader: Loader, boundaries: list[Array], is_timed: bool) -> list[EpochSummary]:
    epochs, count = loader.epochs, len(loader.epochs)
    lost = epochs.lost + sum(sum_by(rows.epoch, rows.lost, count) for rows in (loader.next_calls, loader.teardowns))
    return [
        EpochSummary(
            number=row + 1,
            batches=int(epochs.batches[row]),
            duration_s=float(epochs.last_call[row] - epochs.start[row]),
            lost_s=float(lost[row]) if is_timed else None,
            new_workers=int(epochs.workers[row]) if epochs.generation[row] == 0 else 0,
            boundary=Boundary(*(float(part[row]) for part in boundaries)),
        )
        for row in range(min(count, MAX_EPOCHS_LISTED))
    ]


def _batch_costs(loader: Loader) -> BatchCosts:
    fetched, next_calls = loader.fetched, loader.delivered
    sampler = (loader.next_calls.sampler.sum() + loader.epochs.sampler.sum()) / max(1, len(next_calls))
    times = (
        fetched.end - fetched.start,
        fetched.collate,
        fetched.cpu,
        fetched.blocked,
        fetched.run_queue,
        fetched.send,
        next_calls.receive,
    )
    return BatchCosts(
        float(sampler) * 1000 if len(next_calls) else None,
        *(mean(seconds * 1000) for seconds in times),
        *(mean(counts.astype(float)) for counts in (fetched.samples, fetched.tensors, fetched.nbytes)),
    )


def _workers(loader: Loader) -> list[WorkerSummary]:
    batches, count = loader.batches, loader.worker_count
    batches = batches[batches.worker < count]
    fetched = sum_by(batches.worker, batches.outcome == Outcome.BATCH, count)
    cpu, blocked, queued = (
        sum_by(batches.worker, part, count) for part in (batches.cpu, batches.blocked, batches.run_queue)
    )
    was_recorded = max_by(loader.workers.index, loader.workers.process, count) >= 0
    return [
        WorkerSummary(
            n, int(fetched[n]), float(cpu[n]), float(blocked[n]), None if np.isnan(queued[n]) else float(queued[n])
        )
        for n in range(count)
        if was_recorded[n]
    ]
