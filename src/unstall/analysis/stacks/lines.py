"""The lines that hold each category's lost time."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from unstall.analysis.devices.calls import idle_profile
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.waits import WAIT_PARTS
from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.own_code import SpanSamples, is_in_module, stalls_the_model
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import RUNNING_OR_BLOCKED, Profile
from unstall.timeline.arrays import count_before, is_among, max_by, ratio, sum_by, take
from unstall.timeline.codes import LOADER_CATEGORIES, MODEL_CATEGORIES, Activity, Category, Stage, ThreadState
from unstall.timeline.stacks import NO_STACK, Stack, where
from unstall.timeline.table import Array, Flags, Intervals

_FETCH_STAGES = {"sampling": Stage.FETCH, "collating": Stage.COLLATE}
_SMALLEST_S = 1e-9


def lost_stacks(ranks: list[Rank]) -> dict[str, dict[Stack, float]]:
    """Seconds by category, as a mean over these ranks. Time in which no sample was taken has the empty stack."""
    found: dict[str, dict[Stack, float]] = defaultdict(lambda: defaultdict(float))
    for rank in ranks:
        for category, lost in zip(Category, rank.lost.tolist(), strict=True):
            if lost > 0:
                profile = category_profile(rank, category)
                seconds = [(stack, sum(states)) for stack, states in profile.seconds.items()]
                for stack, each in [*seconds, ((), lost - profile.total)]:
                    if each > _SMALLEST_S:
                        found[category.name][stack] += each / len(ranks)
    return found


def category_profile(rank: Rank, category: Category) -> Profile:
    if rank.timeline.traced:
        return idle_profile(rank, category)
    if category in MODEL_CATEGORIES:
        gil = float(rank.lost_to_gil[category])
        if rank.timeline.has_queue_samples:
            return Profile(
                [gil_holders(rank, gil), launching_profile(rank, rank.spans.lost - rank.spans.gil, category)]
            )
        code = float(rank.lost[category]) - gil if category == Category.forward else 0
        return Profile([gil_holders(rank, gil), forward_code_profile(rank, code)])
    if category in LOADER_CATEGORIES:
        return Profile(_loader_profile(rank, loader, category == Category.epoch_boundary) for loader in rank.loaders)
    spans = rank.spans
    if category not in (Category.gc, Category.compile, Category.checkpoint):
        samples = rank.sampled[is_among(spans.category[rank.sampled.span], (category,))]
        seconds = spans.lost[samples.span] - spans.gil[samples.span]
        return span_profile(rank, samples, seconds, float(rank.lost[category] - rank.lost_to_gil[category]))
    own = spans[spans_in(spans, category)]
    if category == Category.gc:
        return collection_profile(rank, own, own.lost - own.gil)
    if category == Category.compile:  # its stacks are too deep for a sample to reach the user's line
        return call_profile(rank, own, own.lost - own.gil, Activity.COMPILE)
    return checkpoint_profile(rank, own, own.lost - own.gil)


def span_profile(rank: Rank, samples: SpanSamples, seconds: Array, total: float) -> Profile:
    """As `SampledStacks.spread` over spans, but it looks only at those with `samples`, which lost these `seconds`."""
    lasted = rank.spans.end[samples.span] - rank.spans.start[samples.span]
    weight = ratio(seconds, lasted) * samples.weight * is_among(samples.state, RUNNING_OR_BLOCKED)
    # A sample in a hook has the line that calls the model, which is no line of the loop's own code.
    return rank.stacks.profile(samples, weight * (samples.stage != Stage.HOOK) * ~_is_in_sync(rank, samples), total)


def _is_in_sync(rank: Rank, samples: SpanSamples) -> Flags:
    """On a line that waits for the device inside an operator. The device is busy then, whatever its span loses."""
    found = {number for device in rank.timeline.devices for number in np.unique(device.samples.sync).tolist()}
    if not (lines := {where(rank.stacks.stack(number)) for number in found - {NO_STACK}}):
        return np.zeros(len(samples), dtype=bool)
    return np.isin(
        samples.stack, [number for number, stack in enumerate(rank.timeline.stacks) if where(stack) in lines]
    )


def launching_profile(rank: Rank, seconds: Array, category: int) -> Profile:
    """The lines of one of the model's phases that ran while the device idled. `seconds` has a figure for every span."""
    samples = rank.sampled[rank.spans.category[rank.sampled.span] == category]
    return span_profile(rank, samples, seconds[samples.span], float(seconds[spans_in(rank.spans, category)].sum()))


def forward_code_profile(rank: Rank, total: float) -> Profile:
    """The lines inside the model that are blocked, or in a library that is not tensor work."""
    if total <= _SMALLEST_S:
        return Profile()
    samples = rank.sampled[stalls_the_model(rank.sampled) & is_in_module(rank.spans)[rank.sampled.span]]
    return rank.stacks.profile(samples, samples.weight, total)


def collection_profile(rank: Rank, spans: Intervals, seconds: Array) -> Profile:
    collections = rank.timeline.collections
    return _at_latest_call(rank, spans, seconds, collections.start, collections.stack)


def checkpoint_profile(rank: Rank, spans: Intervals, seconds: Array) -> Profile:
    sampled = rank.stacks.spread(spans.start, spans.end, seconds)
    return sampled if sampled.total else call_profile(rank, spans, seconds, Activity.CHECKPOINT)


def call_profile(rank: Rank, spans: Intervals, seconds: Array, activity: int) -> Profile:
    calls = rank.timeline.call_sites[rank.timeline.call_sites.activity == activity]
    return _at_latest_call(rank, spans, seconds, calls.time, calls.stack)


def _at_latest_call(rank: Rank, spans: Intervals, seconds: Array, times: Array, stacks: Array) -> Profile:
    return rank.stacks.at_calls(stacks, sum_by(count_before(times, spans.end) - 1, seconds, len(times)))


def gil_holders(rank: Rank, seconds: float) -> Profile:
    """What the process's other threads were running when the training thread was found waiting for the GIL."""
    if not seconds:
        return Profile()
    own, others = rank.stacks.own, rank.stacks.of_other_threads
    waits = own[own.state == ThreadState.WAITING_FOR_GIL]
    others = others[is_among(others.state, (ThreadState.ON_CPU, ThreadState.BESIDE))]
    is_during = take(waits.time - waits.weight, count_before(waits.time, others.time), np.inf) <= others.time
    return rank.stacks.profile(others, np.where(is_during, others.weight, 0), seconds)


def _loader_profile(rank: Rank, loader: Loader, at_boundary: bool) -> Profile:
    chosen = loader.next_calls.at_boundary == at_boundary
    parts = [wait_profile(rank, loader, part, loader.lost_in(part) * chosen) for part in WAIT_PARTS]
    if at_boundary:
        parts += [rank.stacks.spread(rows.start, rows.end, rows.lost) for rows in (loader.epochs, loader.teardowns)]
    return Profile(parts)


def wait_profile(
    rank: Rank, loader: Loader, part: str, seconds: Array, states: tuple[int, ...] = RUNNING_OR_BLOCKED
) -> Profile:
    """Charges `seconds`, one figure a next() call, to the thread and the stretch of time that this part waited for."""
    rows = np.flatnonzero(seconds)
    if not len(rows):
        return Profile()
    calls, batches, spread, seconds = loader.next_calls, loader.batches, rank.stacks.spread, seconds[rows]
    if part in ("sampler", "handoff"):
        stage = Stage.SAMPLER if part == "sampler" else Stage.RECEIVE
        return spread(calls.start[rows], calls.end[rows], seconds, stages=(stage,))
    if part in _FETCH_STAGES:
        # The whole fetch of a late batch is to blame, not just its last moments, which are what the wait overlaps.
        batch = calls.batch[rows]
        start = np.minimum(take(batches.start, batch, np.inf), calls.start[rows])
        process = take(batches.process, batch, -1)
        return spread(start, take(batches.end, batch, -np.inf), seconds, process, (_FETCH_STAGES[part],), states)
    by_epoch = sum_by(calls.epoch[rows], seconds, len(loader.epochs))
    profile = {"starting": starting_profile, "tail": tail_profile, "teardown": teardown_profile}[part]
    return profile(rank, loader, by_epoch)


def starting_profile(rank: Rank, loader: Loader, by_epoch: Array) -> Profile:
    workers = loader.workers
    start = loader.epochs.start[workers.epoch]
    seconds = _shared(workers.epoch, np.nan_to_num(workers.ready - start), by_epoch)
    return rank.stacks.spread(start, workers.ready, seconds, workers.process, (Stage.START,))


def tail_profile(rank: Rank, loader: Loader, by_epoch: Array) -> Profile:
    last = loader.batches[loader.batches.tail > 0]
    end = last.end - last.collate
    return rank.stacks.spread(end - last.tail, end, _shared(last.epoch, last.tail, by_epoch), last.process)


def teardown_profile(rank: Rank, loader: Loader, by_epoch: Array) -> Profile:
    """The workers' own lines, where they linger in the user's code; else the line at which the loop waits."""
    teardowns, workers, count = loader.teardowns, loader.workers, len(loader.epochs)
    start, end = (max_by(teardowns.epoch, times, count) for times in (teardowns.start, teardowns.end))
    seconds = _shared(workers.epoch, np.ones(len(workers)), by_epoch)
    in_workers = rank.stacks.spread(start[workers.epoch], end[workers.epoch], seconds, workers.process)
    hottest = in_workers.hottest()
    if hottest and hottest[0].where.is_users:
        return in_workers
    return rank.stacks.spread(start, end, by_epoch)


def _shared(epoch: Array, weight: Array, by_epoch: Array) -> Array:
    return np.asarray(by_epoch[epoch] * ratio(weight, sum_by(epoch, weight, len(by_epoch))[epoch]))
