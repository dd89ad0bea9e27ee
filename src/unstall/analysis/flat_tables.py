"""A row for each step and for each batch. The names are the exported columns; what is unknown is masked."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import BatchWaits, Loader
from unstall.analysis.loop.slices import lost_in_slices
from unstall.analysis.loop.steps import Steps
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.analysis.step_range import StepRange
from unstall.timeline.arrays import take
from unstall.timeline.codes import UNKNOWN, Category
from unstall.timeline.table import Array

FlatTable = dict[str, Array]


def step_tables(job: Job, chosen: StepRange) -> Iterator[FlatTable]:
    """One for each rank."""
    clock = JobClock(job)
    for rank in job.each():
        rows, spans = chosen.rows(rank), rank.spans
        steps, zero = rank.steps[rows.start : rows.stop], clock.zero(rank)
        edges = np.append(steps.start, steps.end[-1] if len(steps) else rank.end)
        host_time = lost_in_slices(spans.replace(lost=spans.seconds), edges)
        yield {
            "rank": np.full(len(steps), rank.number),
            "step": np.arange(rows.start, rows.start + len(steps)) + 1,
            "is_evaluation": steps.is_eval,
            "start_s": steps.start - zero,
            "duration_s": steps.end - steps.start,
            "lost_s": _lost(rank, steps),
            **{f"{category.name}_s": host_time[:, category] for category in Category},
        }


def batch_tables(job: Job, chosen: StepRange) -> Iterator[FlatTable]:
    """One for each loader of each rank, all with the same columns."""
    clock = JobClock(job)
    names = sorted({name for _, _, counts in _tagged_loaders(job) for name in counts})
    for rank, loader, counts in _tagged_loaders(job):
        calls = calls_for(loader, rank, chosen)
        none = np.zeros(len(loader.batches))
        tagged = {f"tag_{name}": _known(take(counts.get(name, none), calls.batch, np.nan)) for name in names}
        yield {**_batch_table(rank, loader, calls, clock.zero(rank)), **tagged}


def _tagged_loaders(job: Job) -> Iterator[tuple[Rank, Loader, dict[str, Array]]]:
    for rank in job.each():
        for loader in rank.loaders:
            yield rank, loader, loader.tag_counts(np.arange(len(loader.batches)))


def calls_for(loader: Loader, rank: Rank, chosen: StepRange) -> BatchWaits:
    """The batches that these steps used, and those that were taken meanwhile and used by none."""
    calls, rows, (start, end) = loader.delivered, chosen.rows(rank), chosen.window(rank)
    is_used = (calls.step >= rows.start) & (calls.step < rows.stop)
    return calls[is_used | ((calls.step < 0) & (calls.end > start) & (calls.start < end))]


def _batch_table(rank: Rank, loader: Loader, calls: BatchWaits, zero: float) -> FlatTable:
    fetched = loader.batches

    def seconds(column: Array) -> Array:
        return _known(take(column, calls.batch, np.nan))

    def count(column: Array) -> Array:
        return _known(take(column, calls.batch, UNKNOWN))

    return {
        "rank": np.full(len(calls), rank.number),
        "loader": np.full(len(calls), loader.name, dtype=object),
        "epoch": calls.epoch + 1,
        "batch": calls.place + 1,
        "step": _known(np.where(calls.step < 0, UNKNOWN, calls.step + 1)),
        "worker": _known(calls.worker),
        "asked_s": calls.start - zero,
        "wait_s": calls.end - calls.start,
        "lost_s": _lost(rank, calls),
        "begun_s": seconds(fetched.start - zero),
        "fetch_s": seconds(fetched.end - fetched.start),
        "collate_s": seconds(fetched.collate),
        "on_cpu_s": seconds(fetched.cpu),
        "blocked_s": seconds(fetched.blocked),
        "waiting_for_core_s": seconds(fetched.run_queue),
        "slowest_sample_s": seconds(fetched.slowest),
        "slowest_sample_index": count(
            np.where(loader.settings.iterable | np.isnan(fetched.slowest), UNKNOWN, fetched.slowest_index)
        ),
        "samples": count(fetched.samples),
        "tokens": count(fetched.tokens),
        "bytes": count(fetched.nbytes),
    }


def _lost(rank: Rank, rows: Steps | BatchWaits) -> Array:
    return np.ma.MaskedArray(rows.lost, np.full(len(rows), not rank.is_timed))


def _known(values: Array) -> Array:
    return np.ma.MaskedArray(values, np.isnan(values) if values.dtype.kind == "f" else values < 0)
