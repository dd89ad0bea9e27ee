"""Each loader of a chain, over the stretch of time in which the outermost was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from unstall.analysis.arrays import known_sum, sum_by, take
from unstall.analysis.loader_summary import settings_of
from unstall.analysis.loaders import Loader, delivered_counts
from unstall.analysis.stacks import TRAINER, StackBook
from unstall.analysis.statistics import distribution, outlier_threshold
from unstall.analysis.tag_counts import tag_counts
from unstall.analysis.tags import tag_costs
from unstall.analysis.trainer import Trainer
from unstall.analysis.transforms import transform_costs
from unstall.experiments.loader.results import BusyLine, Level, Outliers, SlowBatch
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import Stage

_SLOWEST_LISTED = 20
_LINES_LISTED = 10
_SHORTEST_SAMPLED_MS = 100  # about ten samples of the stack
# A batch that is slower than the rest by less than this was interrupted by the system.
_SMALLEST_EXCESS_MS = 1.0


def loaders_between(trainer: Trainer, start: float, end: float) -> list[Loader]:
    """With only their pulls in that stretch, the outermost first."""
    cut = (
        replace(each, pulls=each.pulls[(each.pulls.start >= start) & (each.pulls.end <= end)])
        for each in trainer.loaders
    )
    return sorted((each for each in cut if len(each.delivered)), key=lambda each: (each.is_inner, each.pulls.start[0]))


def describe_levels(trainer: Trainer, loaders: list[Loader], wall_s: float, indices: list[list[int]]) -> list[Level]:
    """`indices` are those of the outermost loader's batches, where they are known."""
    levels: list[Level] = []
    for at in reversed(range(len(loaders))):
        level = _level(trainer, loaders[at], loaders[at + 1 :], wall_s, [] if at else indices)
        # A batch holds the tags of the batches that were made inside it.
        inside = {(each.pipeline, *each.place, each.name) for inner in levels for each in inner.transforms}
        own = [each for each in level.transforms if (each.pipeline, *each.place, each.name) not in inside]
        levels.insert(0, replace(level, transforms=own))
    return levels


def _level(trainer: Trainer, loader: Loader, inner: list[Loader], wall_s: float, indices: list[list[int]]) -> Level:
    pulls, note = loader.delivered, loader.settings
    numbers = np.flatnonzero(pulls.batch >= 0)
    made = loader.batches[pulls.batch[numbers]].replace(number=numbers, thread=pulls.thread[numbers])
    counts = tag_counts(trainer.logs, loader.epochs, made)
    samples, make_ms = known_sum(delivered_counts(loader)), (made.end - made.start) * 1000
    extras = {"sampler": note.sampler, "start_method": note.start_method if note.num_workers else None}
    is_known = len(made) > 0
    with_workers = [each for each in inner if each.settings.num_workers]
    return Level(
        name=loader.name,
        created_at=next((line for line in loader.created_at if line.is_users), None),
        settings={**settings_of(loader), **extras} if note.is_dataloader else {},
        overrides=note.overrides,
        batches=len(pulls),
        batches_per_s=len(pulls) / wall_s,
        samples_per_s=None if samples is None else samples / wall_s,
        wait_ms=distribution((pulls.end - pulls.start) * 1000),
        make_ms=distribution(make_ms) if is_known else None,
        own_ms=float((make_ms - _waits_inside_ms(made, inner)).mean()) if is_known else None,
        collate_ms=float(made.collate.mean()) * 1000 if is_known and note.is_dataloader else None,
        outliers=_outliers(loader, made, make_ms - _waits_inside_ms(made, with_workers), indices) if is_known else None,
        tags=tag_costs(counts, made),
        transforms=transform_costs(counts, made),
        lines=_busiest_lines(trainer, made) if make_ms.sum() >= _SHORTEST_SAMPLED_MS else None,
    )


def _waits_inside_ms(made: Columns, inner: Sequence[Loader]) -> Array:
    """For each batch, the time in which its thread was pulling from any of `inner`."""
    if not inner:
        return np.zeros(len(made))
    pulls = Columns.join(loader.pulls for loader in inner).sorted_by("start")
    batch = np.searchsorted(np.maximum.accumulate(made.start), pulls.start) - 1
    is_inside = (pulls.end <= take(made.end, batch, -np.inf)) & (pulls.thread == take(made.thread, batch, -1))
    is_inside &= take(made.process, batch, -1) == TRAINER
    pulls, batch = pulls[is_inside], batch[is_inside]
    is_outermost = pulls.start >= np.append(-np.inf, np.maximum.accumulate(pulls.end))[:-1]
    return sum_by(batch, (pulls.end - pulls.start) * is_outermost, len(made)) * 1000


def _outliers(loader: Loader, made: Columns, ms: Array, indices: list[list[int]]) -> Outliers:
    threshold = max(outlier_threshold(ms), float(np.median(ms)) + _SMALLEST_EXCESS_MS)
    rows = np.flatnonzero(ms > threshold)
    slowest = []
    for row in rows[np.argsort(-ms[rows])][:_SLOWEST_LISTED].tolist():
        number, worker, index = int(made.number[row]), int(made.worker[row]), int(made.slowest_index[row])
        sample_ms = None if np.isnan(made.slowest[row]) else float(made.slowest[row]) * 1000
        samples = [index] if index >= 0 else indices[number] if number < len(indices) else []
        samples = [] if loader.settings.iterable else samples
        slowest.append(SlowBatch(number, float(ms[row]), worker if worker >= 0 else None, samples, sample_ms))
    mean_ms = float(ms[rows].mean()) if len(rows) else None
    time_share = float(ms[rows].sum() / ms.sum()) if len(rows) else 0.0
    return Outliers(threshold, len(rows), len(rows) / len(ms), time_share, mean_ms, slowest)


def _busiest_lines(trainer: Trainer, made: Columns) -> list[BusyLine]:
    thread = int(made.thread[0])
    stacks = trainer.stacks if thread == trainer.thread else StackBook(trainer.logs, thread)
    profile = stacks.spread(made.start, made.end, made.end - made.start, made.process, (Stage.FETCH, Stage.COLLATE))
    to_ms = 1000 / len(made)
    return [
        BusyLine(hot.where, hot.lost_s / profile.total, hot.on_cpu_s * to_ms, hot.blocked_s * to_ms, hot.stack)
        for hot in profile.hottest()[:_LINES_LISTED]
    ]
