"""Each loader of a chain, over the stretch of time in which the outermost was measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unstall.analysis.loaders.loader import BatchWaits, Loader
from unstall.analysis.loaders.summary import settings_of
from unstall.analysis.loaders.tags import tag_costs
from unstall.analysis.loaders.transforms import transform_costs
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import SampledStacks
from unstall.analysis.statistics import distribution, outlier_threshold
from unstall.experiments.loader.results import BusyLine, Level, Outliers, SlowBatch
from unstall.timeline.arrays import known_sum, sum_by, take
from unstall.timeline.codes import Stage
from unstall.timeline.loading import Batches
from unstall.timeline.model import MAIN
from unstall.timeline.table import Array, Integers

_SLOWEST_LISTED = 20
_LINES_LISTED = 10
_SHORTEST_SAMPLED_MS = 100  # about ten samples of the stack
# A batch that is slower than the rest by less than this was interrupted by the system.
_SMALLEST_EXCESS_MS = 1.0


@dataclass(frozen=True, eq=False)
class _Delivered(Batches):
    number: Integers  # among the measured batches
    thread: Integers  # that took it


def loaders_between(rank: Rank, start: float, end: float) -> list[Loader]:
    """With only their `next()` calls in that stretch, the outermost first."""
    cut = (
        replace(each, next_calls=each.next_calls[(each.next_calls.start >= start) & (each.next_calls.end <= end)])
        for each in rank.loaders
    )
    return sorted(
        (each for each in cut if len(each.delivered)), key=lambda each: (each.is_inner, each.next_calls.start[0])
    )


def describe_levels(rank: Rank, loaders: list[Loader], wall_s: float, indices: list[list[int]]) -> list[Level]:
    """`indices` are those of the outermost loader's batches, where they are known."""
    levels: list[Level] = []
    for at in reversed(range(len(loaders))):
        level = _level(rank, loaders[at], loaders[at + 1 :], wall_s, [] if at else indices)
        # A batch holds the tags of the batches that were fetched inside it.
        inside = {(each.pipeline, *each.place, each.name) for inner in levels for each in inner.transforms}
        own = [each for each in level.transforms if (each.pipeline, *each.place, each.name) not in inside]
        levels.insert(0, replace(level, transforms=own))
    return levels


def _level(rank: Rank, loader: Loader, inner: list[Loader], wall_s: float, indices: list[list[int]]) -> Level:
    next_calls, note = loader.delivered, loader.settings
    numbers = np.flatnonzero(next_calls.batch >= 0)
    rows = next_calls.batch[numbers]
    fetched = _Delivered(**vars(loader.batches[rows]), number=numbers, thread=next_calls.thread[numbers])
    counts = loader.tag_counts(rows)
    samples, make_ms = known_sum(loader.delivered_counts()), (fetched.end - fetched.start) * 1000
    extras = {"sampler": note.sampler, "start_method": note.start_method if note.num_workers else None}
    is_known = len(fetched) > 0
    less_workers_ms = make_ms - _waits_inside_ms(fetched, [each for each in inner if each.settings.num_workers])
    return Level(
        name=loader.name,
        created_at=next((line for line in loader.created_at if line.is_users), None),
        settings={**settings_of(loader), **extras} if note.is_dataloader else {},
        overrides=note.overrides,
        batches=len(next_calls),
        batches_per_s=len(next_calls) / wall_s,
        samples_per_s=None if samples is None else samples / wall_s,
        wait_ms=distribution((next_calls.end - next_calls.start) * 1000),
        make_ms=distribution(make_ms) if is_known else None,
        own_ms=float((make_ms - _waits_inside_ms(fetched, inner)).mean()) if is_known else None,
        collate_ms=float(fetched.collate.mean()) * 1000 if is_known and note.is_dataloader else None,
        outliers=_outliers(loader, fetched, less_workers_ms, indices) if is_known else None,
        tags=tag_costs(counts, fetched),
        transforms=transform_costs(counts, fetched),
        lines=_busiest_lines(rank, fetched) if make_ms.sum() >= _SHORTEST_SAMPLED_MS else None,
    )


def _waits_inside_ms(fetched: _Delivered, inner: Sequence[Loader]) -> Array:
    """For each batch, the time in which its thread was waiting for any of `inner`."""
    if not inner:
        return np.zeros(len(fetched))
    waits = BatchWaits.join(loader.next_calls for loader in inner)
    waits = waits.sorted_by(waits.start)
    batch = np.searchsorted(np.maximum.accumulate(fetched.start), waits.start) - 1
    is_inside = (waits.end <= take(fetched.end, batch, -np.inf)) & (waits.thread == take(fetched.thread, batch, -1))
    is_inside &= take(fetched.process, batch, -1) == MAIN
    waits, batch = waits[is_inside], batch[is_inside]
    is_outermost = waits.start >= np.append(-np.inf, np.maximum.accumulate(waits.end))[:-1]
    return sum_by(batch, (waits.end - waits.start) * is_outermost, len(fetched)) * 1000


def _outliers(loader: Loader, fetched: _Delivered, ms: Array, indices: list[list[int]]) -> Outliers:
    threshold = max(outlier_threshold(ms), float(np.median(ms)) + _SMALLEST_EXCESS_MS)
    rows = np.flatnonzero(ms > threshold)
    slowest = []
    for row in rows[np.argsort(-ms[rows])][:_SLOWEST_LISTED].tolist():
        number, worker, index = int(fetched.number[row]), int(fetched.worker[row]), int(fetched.slowest_index[row])
        sample_ms = None if np.isnan(fetched.slowest[row]) else float(fetched.slowest[row]) * 1000
        samples = [index] if index >= 0 else indices[number] if number < len(indices) else []
        samples = [] if loader.settings.iterable else samples
        slowest.append(SlowBatch(number, float(ms[row]), worker if worker >= 0 else None, samples, sample_ms))
    mean_ms = float(ms[rows].mean()) if len(rows) else None
    time_share = float(ms[rows].sum() / ms.sum()) if len(rows) else 0.0
    return Outliers(threshold, len(rows), len(rows) / len(ms), time_share, mean_ms, slowest)


def _busiest_lines(rank: Rank, fetched: _Delivered) -> list[BusyLine]:
    thread = int(fetched.thread[0])
    stacks = SampledStacks(rank.timeline, thread)
    profile = stacks.spread(
        fetched.start, fetched.end, fetched.end - fetched.start, fetched.process, (Stage.FETCH, Stage.COLLATE)
    )
    to_ms = 1000 / len(fetched)
    return [
        BusyLine(hot.where, hot.lost_s / profile.total, hot.on_cpu_s * to_ms, hot.blocked_s * to_ms, hot.stack)
        for hot in profile.hottest()[:_LINES_LISTED]
    ]
