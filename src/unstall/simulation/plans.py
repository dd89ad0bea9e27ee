"""What one iterator has to fetch, under some setup."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.simulation.costs import Costs
from unstall.simulation.scenario import Setup
from unstall.simulation.script import Call, LoaderCalls
from unstall.timeline.arrays import take
from unstall.timeline.table import Array

Task = tuple[float, float]  # seconds on CPU, and blocked


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]  # in the order in which they are handed out
    owners: list[int] | None  # the worker that has each task's shard; None if any worker can fetch any
    sampler: list[float]  # for each task
    shuffling: float  # the sampler's work before its first index
    head: Task
    tail: float
    is_opened_here: bool
    has_new_workers: bool
    runs_out: bool


def plans_for(costs: Costs, setup: Setup, calls: LoaderCalls) -> dict[int, Plan]:
    """By epoch, for one loader's calls in a stretch. Epochs that a setup joins share one plan."""
    loader = costs.loader
    next_calls = loader.next_calls[calls.row[calls.call == Call.NEXT]]
    if not costs.recorded.in_order:
        next_calls = next_calls[np.argsort(take(loader.batches.start, next_calls.batch, np.inf), kind="stable")]
    tasks = _tasks(costs, setup, next_calls.batch)
    sampler = (
        next_calls.sampler if not costs.sampler_on_cpu else np.minimum(next_calls.sampler, next_calls.cpu)
    ) * setup.sampler
    opened, ended = (set(calls.epoch[calls.call == call].tolist()) for call in (Call.OPEN, Call.END))
    epochs = np.unique(calls.epoch).tolist()
    is_joined = setup.one_iterator or (setup.across_epochs and setup.workers > 0)
    order = np.argsort(next_calls.epoch, kind="stable")
    groups = [order] if is_joined else np.split(order, np.searchsorted(next_calls.epoch[order], epochs[1:]))
    plans = {}
    for epoch, rows in zip(epochs, groups, strict=False):
        by_index, shuffling = _sampler_costs(costs, setup, epoch, sampler[rows], epoch in opened)
        is_all_here = loader.is_read_whole[epoch] and len(rows) == loader.epochs.batches[epoch]
        plans[epoch] = Plan(
            [tasks[row] for row in rows.tolist()],
            next_calls.worker[rows].tolist() if costs.is_uneven and not setup.even_shards else None,
            by_index,
            shuffling,
            _head(costs, setup, epoch),
            float(costs.tail[epoch]) * setup.tail,
            is_opened_here=epoch in opened,
            has_new_workers=epoch == 0 or (setup.workers > 0 and not setup.keeps_workers),
            runs_out=(epoch in ended or bool(is_all_here)) and not is_joined,
        )
    return dict.fromkeys(epochs, plans[epochs[0]]) if is_joined and epochs else plans


def _tasks(costs: Costs, setup: Setup, rows: Array) -> list[Task]:
    if setup.longest_batch_s < np.inf:
        rows = np.where(costs.seconds[rows] > setup.longest_batch_s, -1, rows)
    batches, handoff = costs.batches[rows], costs.handoff
    cpu = batches.sample_cpu * setup.sampling + batches.collate_cpu * setup.collating
    blocked = batches.sample_blocked * setup.sampling + batches.collate_blocked * setup.collating
    if setup.single_threaded:
        cpu, blocked = (cpu + blocked) * costs.share_without_pool, blocked * 0
    cpu += (handoff.send_cpu if setup.workers else handoff.private_copy) * setup.handoff
    return list(zip(cpu.tolist(), blocked.tolist(), strict=True))


def _head(costs: Costs, setup: Setup, epoch: int) -> Task:
    # A loader that is opened once pays its head once, and no change to epoch boundaries saves that.
    factor = setup.head if len(costs.tail) > 1 else setup.start
    if setup.head_is_kept and setup.keeps_workers and epoch > 0:
        factor = 0
    return float(costs.head_cpu[epoch]) * factor, float(costs.head_blocked[epoch]) * factor


def _sampler_costs(
    costs: Costs, setup: Setup, epoch: int, by_call: Array, is_opened: bool
) -> tuple[list[float], float]:
    """A next() call pays for an index that is some batches ahead of its own; iter() pays for the first few."""
    if not len(by_call):
        return [], 0.0
    ahead = min(len(by_call), costs.recorded.workers * costs.recorded.prefetch) if is_opened else 0
    later = by_call[: len(by_call) - ahead] if costs.loader.epochs.ran_out[epoch] else by_call
    typical = float(np.median(later)) if len(later) > 1 else costs.typical_sampler_s * setup.sampler
    shuffling = max(0.0, float(costs.loader.epochs.sampler[epoch]) * setup.sampler - typical * ahead)
    by_index = [typical] * ahead + later.tolist()
    if setup.one_iterator and not costs.recorded.workers:  # then each first next() held a shuffle
        by_index = [min(by_index)] + [0.0] * (len(by_index) - 1)
    return by_index, shuffling
