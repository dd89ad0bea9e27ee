"""Waits that come from how work is dispatched to workers and taken back, not from the work itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.summary import SlowSample, slowest_samples
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import LoaderContext
from unstall.diagnosis.settings import batch_bytes
from unstall.messages import Message, message
from unstall.simulation.handoff import expected_parts
from unstall.timeline.arrays import mean, sum_by
from unstall.timeline.codes import Stage

_WORKERS_NAMED = 8


def sampler(context: LoaderContext) -> Iterator[Attribution]:
    loader, epochs = context.loader, context.loader.epochs
    seconds = float(loader.next_calls.sampler.sum() + epochs.sampler.sum())
    if not context.is_worth_saying(seconds):
        return
    starting = np.minimum(epochs.lost, epochs.sampler)
    at_start = context.rank.stacks.spread(epochs.start, epochs.end, starting, stages=(Stage.SAMPLER,))
    name = loader.settings.sampler or message("sampler.unnamed")
    yield context.attribute(
        "sampler",
        message("sampler.title", loader=context.label),
        context.then(sampler=0),
        Profile([context.waits_in("sampler"), at_start]),
        [message("sampler.cost", name=name, seconds=seconds / len(loader.delivered)), message("sampler.serial")],
        Fix(message("sampler.fix"), context.bound(context.alone(sampler=0))),
    )


def idle_workers(context: LoaderContext) -> Iterator[Attribution]:
    if not context.costs.is_uneven:
        return
    fetched, workers = context.loader.fetched, context.costs.recorded.workers
    counts = sum_by(fetched.worker, np.ones(len(fetched)), workers)[:_WORKERS_NAMED].astype(int).tolist()
    counts += ["..."] * (workers > _WORKERS_NAMED)
    yield context.attribute(
        "idle_workers",
        message("idle_workers.title", loader=context.label),
        context.then(even_shards=True),
        context.waits_in("sampling"),
        [message("idle_workers.counts", workers=workers, counts=counts), message("idle_workers.no_more")],
        Fix(
            message("idle_workers.fix", workers=workers),
            context.gain(context.alone(even_shards=True)),
            [message("idle_workers.other_order")],
        ),
    )


def slow_outliers(context: LoaderContext) -> Iterator[Attribution]:
    loader, costs, setup = context.loader, context.costs, context.setup
    if not setup.workers:
        return
    batches = len(loader.delivered)
    step_s = (context.rank.loop_s - loader.lost_s) / batches
    limit = max(thresholds.OUTLIER_TIMES_TYPICAL * costs.typical_s, costs.typical_s + step_s)
    seconds = costs.seconds[loader.next_calls.batch]
    is_slow = seconds > limit
    if not is_slow.any() or is_slow.sum() > thresholds.MOST_OUTLIERS_SHARE * batches:
        return
    depth = max(thresholds.DEEP_PREFETCH, 2 * setup.prefetch)
    options = [context.alone(prefetch=depth)]  # first, since it changes nothing that is trained on
    if loader.settings.in_order and setup.workers > 1 and not context.obstacle_to(in_order=False):
        options += [context.alone(in_order=False), context.alone(in_order=False, prefetch=depth)]
    times = {option: context.replay.play(option).seconds for option in options}
    best = next(each for each in options if times[each] <= (1 + thresholds.AS_FAST_IN_ORDER) * min(times.values()))
    slow, slow_s = int(is_slow.sum()), float(seconds[is_slow].mean())
    evidence = [message("slow_outliers.count", slow=slow, batches=batches, seconds=slow_s, typical=costs.typical_s)]
    if samples := [each for each in slowest_samples(loader) if each.index is not None]:
        named = [_named(each, loader.slow_files.get(each.index or 0)) for each in samples]
        evidence.append(message("slow_outliers.samples", samples=named))
    yield context.attribute(
        "slow_outliers",
        message("slow_outliers.title", loader=context.label),
        # Only as far as other batches could have gone ahead; beyond that the slow ones are simply too much work.
        min(context.then(longest_batch_s=limit), context.then(in_order=False, prefetch=depth), key=context.saving),
        context.waits_in("sampling", "collating", next_calls=is_slow),
        evidence,
        context.fix_by_settings(best, message("slow_outliers.repair")),
    )


def _named(sample: SlowSample, file: str | None) -> Message:
    if file is None:
        return message("slow_outliers.sample", index=sample.index, ms=sample.ms)
    return message("slow_outliers.file", index=sample.index, file=file, ms=sample.ms)


def handoff(context: LoaderContext) -> Iterator[Attribution]:
    """The fix is for the largest part of a hand-off's cost, and leaves the other parts."""
    loader, costs, cost = context.loader, context.costs, context.costs.handoff
    if not context.setup.workers:
        return
    tensors, nbytes = mean(loader.fetched.tensors.astype(float)) or 0, batch_bytes(costs)
    receive = cost.receive_cpu + cost.receive_blocked
    # Pickling is work. On a busy machine even one small tensor is slow to arrive, but that time is spent blocked.
    expected, measured = expected_parts(tensors, nbytes, context.replay.machine), cost.receive_cpu + cost.send_cpu
    is_ordinary, freeing_cpu = False, cost.unmapping
    if expected.more_tensors > max(expected.fixed, expected.copying):
        left, advice = 1 - expected.more_tensors / sum(expected), message("handoff.pack")
    elif expected.copying > expected.fixed:
        left, advice = 1 - expected.copying * (1 - thresholds.BYTES_LEFT) / sum(expected), message("handoff.shrink")
    elif measured > thresholds.PICKLED_TIMES_EXPECTED * max(expected.fixed, sum(expected) - expected.fixed):
        left, advice = min(0.5, expected.fixed / measured), message("handoff.use_tensors")
        freeing_cpu = cost.receive_cpu  # at most: the objects are freed one by one, as they were unpickled
    elif receive * len(loader.delivered) >= thresholds.ORDINARY_HANDOFF_SHARE * context.rank.loop_s:
        left, advice, is_ordinary = 0.5, message("handoff.fewer"), True  # batches of twice the size
    else:
        return
    freeing = context.freeing(freeing_cpu * (1 + context.replay.processors.use.queueing))
    if not context.is_worth_saying(context.left_s + freeing.total):
        return
    is_better_without = context.saving(context.then(workers=0)) > context.saving(context.then(handoff=left))
    fix = Fix(advice, context.gain(context.alone(handoff=left), freeing.total * (1 - left)))
    if is_better_without and not context.obstacle_to(num_workers=0):
        fix = context.fix_by_settings(context.alone(workers=0), advice)
    evidence = message(
        "handoff.cost", tensors=tensors, nbytes=nbytes, send=cost.send_cpu, receive=receive, fetch=costs.typical_s
    )
    yield context.attribute(
        "handoff",
        message("handoff.title", loader=context.label),
        context.then(handoff=left if is_ordinary and not is_better_without else 0),
        context.waits_in("handoff", *["collating"] * (cost.sharing > 0)),
        [evidence, message("handoff.serial")],
        fix,
        freeing=freeing,
    )
