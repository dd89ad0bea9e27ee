"""What each batch of a loader costs when it has a core to itself."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.storage import saturation_of, share_on_locks
from unstall.analysis.rank import Rank
from unstall.simulation.handoff import Handoff
from unstall.simulation.lifecycle import Lifecycle
from unstall.simulation.processors import Processors, queueing_of_programs
from unstall.simulation.scenario import Setup
from unstall.simulation.typical import known_or
from unstall.timeline.arrays import max_by, median, ratio, sum_by
from unstall.timeline.codes import Outcome
from unstall.timeline.joins import joint_key
from unstall.timeline.loading import Batches
from unstall.timeline.table import Array, Floats, Table

DEFAULT_PREFETCH = 2
# Helper threads that use less than this share of a fetch are ours, or hand batches over.
_SMALLEST_POOL_SHARE = 0.2
_WAIT_A_HELPER_SECOND = 3
# A worker with less than this share of the busiest one's batches has run out of shards.
_IDLE_SHARE = 0.6
_PARTS = ("sample_cpu", "sample_blocked", "collate_cpu", "collate_blocked")


@dataclass(frozen=True, eq=False)
class FetchCosts(Table):
    sample_cpu: Floats
    sample_blocked: Floats
    collate_cpu: Floats
    collate_blocked: Floats


@dataclass(frozen=True, eq=False)
class Costs:
    loader: Loader
    recorded: Setup
    batches: FetchCosts  # for each row of the loader's batches and then one for a typical batch
    head_cpu: Array  # for each epoch: what a worker does before its first batch
    head_blocked: Array
    tail: Array  # for each epoch: what a worker does after its last batch
    first_use_cpu: float  # the part of a new worker's first batch that later batches are spared
    first_use_blocked: float
    threads: float  # that work while a batch is on CPU
    share_without_pool: float  # of a batch's time that might be left with one thread; 1 if there is no pool
    is_uneven: bool  # some workers of an iterable dataset run out long before others
    lanes: float | None  # how many readers the storage serves at full speed
    sampler_on_cpu: bool
    lifecycle: Lifecycle
    handoff: Handoff

    @property
    def seconds(self) -> Array:
        return _total(self.batches)

    @property
    def typical_s(self) -> float:
        return float(self.seconds[-1])

    @functools.cached_property
    def typical_sampler_s(self) -> float:
        return float(np.median(self.loader.delivered.sampler))

    @property
    def head_s(self) -> float:
        return float(np.median(self.head_cpu + self.head_blocked))

    @property
    def is_rebuilt(self) -> bool:
        """The DataLoader itself is made anew for each epoch, so no setting can keep its workers."""
        settings = self.loader.settings
        return (settings.is_rebuilt or settings.persistent_workers) and not self.recorded.keeps_workers

    def mean(self, *parts: str) -> float:
        """For a delivered batch."""
        rows = self.loader.delivered.batch
        return sum(float(getattr(self.batches, part)[rows].mean()) for part in parts)


def costs_of(rank: Rank, loader: Loader, processors: Processors, lifecycle: Lifecycle, handoff: Handoff) -> Costs:
    rows, epochs, settings = loader.batches, loader.epochs, loader.settings
    batches, tail, threads = _split(rank, loader, processors, handoff.sharing)
    saturation = saturation_of(loader)
    batches = batches.replace(
        sample_blocked=batches.sample_blocked / (saturation.concurrency / (saturation.lanes or np.inf)).clip(min=1)
    )
    is_made, is_first = rows.outcome == Outcome.BATCH, rows.seq == 0
    later = is_made & ~is_first
    typical = {part: float(np.median(getattr(batches, part)[later if later.any() else is_made])) for part in _PARTS}
    excess_cpu, excess_blocked = _first_batch_excess(loader, batches, typical, is_made & is_first)
    is_new = (epochs.generation == 0) & ((epochs.workers > 0) | (np.arange(len(epochs)) == 0))
    # Each pair is on CPU, and blocked. A first batch's excess moves to the worker's start, or to the epoch's head.
    first_use = [
        _first_use(excess, rows, is_made & is_first, is_new, settings.iterable)
        for excess in (excess_cpu, excess_blocked)
    ]
    moved = [
        excess if settings.iterable else np.minimum(excess, once) * is_new[rows.epoch]
        for excess, once in zip((excess_cpu, excess_blocked), first_use, strict=True)
    ]
    starts = sum_by(rows.epoch, is_made & is_first, len(epochs))
    head_cpu, head_blocked = (
        (ratio(sum_by(rows.epoch, part, len(epochs)), starts) - once * is_new).clip(min=0) * settings.iterable
        for part, once in zip(moved, first_use, strict=True)
    )
    opening = max_by(loader.workers.epoch, loader.workers.ready - loader.workers.opening, len(epochs))
    if not len(loader.workers):
        opening = (epochs.end - epochs.start - epochs.sampler - epochs.paused).clip(min=0)
    batches = batches.replace(
        sample_cpu=batches.sample_cpu - moved[0], sample_blocked=batches.sample_blocked - moved[1]
    )
    next_calls = loader.next_calls
    return Costs(
        loader,
        _recorded_setup(loader),
        FetchCosts(**{part: np.append(getattr(batches, part), typical[part]) for part in _PARTS}),
        head_cpu,
        head_blocked + np.nan_to_num(opening),
        np.nan_to_num(max_by(rows.epoch, tail, len(epochs))),
        first_use_cpu=first_use[0],
        first_use_blocked=first_use[1],
        threads=threads,
        share_without_pool=_share_without_pool(loader),
        is_uneven=_is_uneven(loader),
        sampler_on_cpu=bool(np.minimum(next_calls.cpu, next_calls.sampler).sum() >= next_calls.sampler.sum() / 2),
        lanes=saturation.lanes,
        lifecycle=lifecycle,
        handoff=handoff,
    )


def _total(batches: FetchCosts) -> Array:
    return np.sum([getattr(batches, part) for part in _PARTS], axis=0)  # type: ignore[no-any-return]


def _recorded_setup(loader: Loader) -> Setup:
    settings, epochs = loader.settings, loader.epochs
    survived = bool((epochs.generation > 0).any())
    return Setup(
        workers=int(epochs.workers.max()),
        prefetch=settings.prefetch_factor or DEFAULT_PREFETCH,
        keeps_workers=survived or (settings.persistent_workers and len(epochs) == 1),
        in_order=settings.in_order is not False,
    )


def _split(rank: Rank, loader: Loader, processors: Processors, sharing: float) -> tuple[FetchCosts, Array, float]:
    """Each fetch's _PARTS and tail, without waits for a core and pauses of the loop; and its threads."""
    rows, next_calls = loader.batches, loader.next_calls
    wall = rows.end - rows.start
    paused = sum_by(next_calls.batch, next_calls.paused, len(rows)) * rows.in_process
    cpu, blocked = (
        (np.nan_to_num(rows.cpu, nan=0) - paused).clip(min=0),
        np.where(np.isnan(rows.cpu), wall, rows.blocked),
    )
    threads = 1.0
    if rows.helper_cpu.sum() > _SMALLEST_POOL_SHARE * wall.sum():
        # A fetch that reads or sleeps is not waiting for them: an idle OpenMP thread spins, and the model's do too.
        waiting_for_pool = np.minimum(rows.helper_cpu, blocked * known_or(share_on_locks(rank, loader), 1))
        all_threads = float((cpu + rows.helper_cpu).sum())
        cpu, blocked = cpu + waiting_for_pool, blocked - waiting_for_pool
        # In the training process the other threads may as well be the model's.
        threads = max(1.0, all_threads / float(cpu.sum())) if len(loader.workers) else 1.0
    if rows.program_cpu.any():
        threads = max(threads, float(rows.program_cpu.sum() / max(cpu.sum(), 1e-9)))
        blocked = (blocked - queueing_of_programs(loader, processors.host, processors.cores.count)).clip(min=0)
    alone = ratio(cpu + blocked, wall)
    collate_cpu = np.minimum(rows.collate * alone, cpu)
    collate_blocked = np.minimum(rows.collate * alone - collate_cpu, blocked)
    cpu, blocked = cpu - collate_cpu, blocked - collate_blocked
    tail = np.minimum(rows.tail * alone, cpu + blocked)
    tail_blocked = np.minimum(tail, blocked)
    batches = FetchCosts(
        sample_cpu=(cpu - (tail - tail_blocked)).clip(min=0),
        sample_blocked=blocked - tail_blocked,
        collate_cpu=(collate_cpu - sharing).clip(min=0),
        collate_blocked=collate_blocked,
    )
    return batches, tail, threads


def _share_without_pool(loader: Loader) -> float:
    """At best the pool's threads only got in each other's way, and the fetching thread's own CPU time is the work."""
    fetched = loader.fetched
    cpu, helpers, blocked = (float(np.nansum(part)) for part in (fetched.cpu, fetched.helper_cpu, fetched.blocked))
    if not len(loader.workers) or helpers <= cpu / 2:
        return 1.0
    return (cpu + max(0.0, blocked - _WAIT_A_HELPER_SECOND * helpers)) / (cpu + blocked + 1e-9)


def _first_batch_excess(loader: Loader, batches: FetchCosts, typical: dict[str, float], is_first: Array) -> list[Array]:
    """On CPU and blocked. Where samples were timed, only the first of them can be start-up."""
    rows = loader.batches
    excess = [(getattr(batches, part) - typical[part]).clip(min=0) * is_first for part in _PARTS[:2]]
    share = np.fmin(ratio(rows.first, excess[0] + excess[1]), 1)
    return [part * share for part in excess]


def _first_use(excess: Array, rows: Batches, is_first: Array, is_new: Array, is_iterable: bool) -> float:
    """The median, since one slow sample that happens to come first is not start-up."""
    in_new, in_kept = (median(excess[is_first & (is_new[rows.epoch] == new)]) for new in (True, False))
    if in_new is None or (is_iterable and in_kept is None):
        return 0.0
    return max(0.0, in_new - (in_kept or 0))


def _is_uneven(loader: Loader) -> bool:
    rows, count = loader.batches, int(loader.epochs.workers.max())
    ends = rows[(rows.outcome == Outcome.END) & (rows.worker >= 0)]
    if count < 2 or not len(ends):
        return False
    fetched = loader.fetched
    most = max_by(fetched.epoch, fetched.seq + 1.0, len(loader.epochs))[ends.epoch]
    _, first = np.unique(joint_key(ends.epoch, ends.worker), return_index=True)
    is_early = ends.seq[first] + 1 < _IDLE_SHARE * most[first]
    return len(np.unique(ends.epoch[first][is_early])) * 2 >= len(np.unique(ends.epoch))
