"""Waits where one iterator ends and the next begins."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from unstall.analysis.stacks.lines import starting_profile, teardown_profile
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.causes.prefetching import prefetch_helps_across_epochs
from unstall.diagnosis.context import LoaderContext
from unstall.diagnosis.settings import edit_first
from unstall.messages import message
from unstall.timeline.arrays import sum_by, take


def iterator_per_step(context: LoaderContext) -> Iterator[Attribution]:
    loader, epochs = context.loader, context.loader.epochs
    is_dropped = ~loader.is_read_whole & (epochs.batches <= thresholds.MOST_BATCHES_AN_ITERATOR)
    if is_dropped.sum() < max(thresholds.FEWEST_DROPPED_ITERATORS, len(epochs) / 2):
        return
    if not context.rank.trains_on(loader) and len(epochs) < thresholds.ITERATORS_A_STEP * len(context.rank.steps):
        return  # a short evaluation, which would read other samples each time if it kept its iterator
    shuffling = float(loader.delivered.sampler.mean() + epochs.sampler.mean())
    fixed, freeing = context.then(one_iterator=True), context.freeing(shuffling * thresholds.FREEING_AN_ORDER_SHARE)
    lost = context.saving(fixed) + freeing.total
    each = message("iterator_per_step.workers" if context.costs.recorded.workers else "iterator_per_step.sampler")
    repeats = loader.settings.iterable or loader.settings.sampler == "SequentialSampler"
    yield context.attribute(
        "iterator_per_step",
        message("iterator_per_step.title", loader=context.label),
        fixed,
        context.rank.stacks.at_calls(epochs.stack, is_dropped * lost / is_dropped.sum()),
        [message("iterator_per_step.count", iterators=len(epochs), batches=len(loader.delivered), each=each)],
        Fix(
            message("iterator_per_step.fix"),
            context.gain(context.alone(one_iterator=True), freeing.total),
            [message("iterator_per_step.moves_on" if repeats else "iterator_per_step.no_repeats")],
        ),
        freeing=freeing,
    )


def epoch_tail(context: LoaderContext) -> Iterator[Attribution]:
    loader, costs = context.loader, context.costs
    tail, linger = float(costs.tail.mean()), costs.lifecycle.linger
    if not context.is_worth_saying((tail + linger) * len(loader.epochs)):
        return
    if tail >= linger:
        profile = context.waits_in("tail")
        evidence, advice = message("epoch_tail.iterator", seconds=tail), message("epoch_tail.do_not_wait")
    else:
        by_epoch = sum_by(loader.next_calls.epoch, loader.lost_in("teardown"), len(loader.epochs))
        by_epoch += sum_by(loader.teardowns.epoch, loader.teardowns.lost, len(loader.epochs))
        profile = teardown_profile(context.rank, loader, by_epoch)
        evidence = message("epoch_tail.workers", seconds=linger)
        can_persist = not context.obstacle_to(persistent_workers=True)
        advice = message("epoch_tail.stop_or_persist" if can_persist else "epoch_tail.stop_threads")
    title, fix = message("epoch_tail.title", loader=context.label), Fix(advice, context.bound(context.alone(tail=0)))
    yield context.attribute("epoch_tail", title, context.then(tail=0), profile, [evidence], fix)


def worker_startup(context: LoaderContext) -> Iterator[Attribution]:
    loader, costs, setup, life = context.loader, context.costs, context.setup, context.costs.lifecycle
    restarts = int((loader.epochs.generation[1:] == 0).sum())
    if not setup.workers or setup.keeps_workers or setup.one_iterator or not restarts:
        return
    opens_once = _head_looks_like_set_up(context)
    first_use = costs.first_use_cpu + costs.first_use_blocked + costs.head_s * opens_once
    parts = [
        message("worker_startup.launch", seconds=life.launch, method=loader.settings.start_method),
        message("worker_startup.boot", seconds=life.boot_cpu + life.boot_blocked),
        message("worker_startup.first_sample", seconds=first_use),
        message("worker_startup.exit", seconds=life.exit_cpu),
    ]
    whole = sum(part.values["seconds"] for part in parts)
    parts = [part for part in parts if part.values["seconds"] > thresholds.NAMED_START_SHARE * whole]
    evidence = [message("worker_startup.restarts", restarts=restarts, parts=parts)]
    fix = context.fix_by_settings(context.alone(keeps_workers=True))
    if opens_once and not fix.obstacle:
        evidence.append(message("worker_startup.may_recur"))
        hoped, feared = context.gain(context.alone(keeps_workers=True, head_is_kept=True)), fix.gain
        gain = hoped and feared and dataclasses.replace(hoped, low=feared.low)
        fix = dataclasses.replace(fix, advice=message("worker_startup.keep_too", settings=fix.advice), gain=gain)
    if costs.is_rebuilt and not fix.obstacle:
        evidence.append(message("worker_startup.rebuilt"))
        fix = Fix(message("worker_startup.build_once"), fix.gain, fix.side_effects)
    title = message("worker_startup.title", loader=context.label)
    fixed = context.then(keeps_workers=True, head_is_kept=opens_once)
    yield context.attribute("worker_startup", title, fixed, _startup_profile(context, first_use), evidence, fix)


def _head_looks_like_set_up(context: LoaderContext) -> bool:
    """A buffer fills on the line that later batches run too; set-up is on a line of its own."""
    loader, costs = context.loader, context.costs
    is_large = context.is_worth_saying(costs.head_s * len(loader.epochs)) and costs.head_s > costs.typical_s
    if not loader.settings.iterable or not is_large:
        return False
    heads = Profile(
        [context.waits_in("starting"), context.waits_in("sampling", next_calls=loader.next_calls.at_boundary)]
    )
    later = loader.batches[loader.batches.seq > 0]
    lines = context.rank.stacks.spread(later.start, later.end, later.end - later.start, later.process).hottest()
    return all(hot.where not in [line.where for line in lines] for hot in heads.hottest()[:1])


def _startup_profile(context: LoaderContext, first_use: float) -> Profile:
    loader, rank, costs = context.loader, context.rank, context.costs
    is_first = take(loader.batches.seq, loader.next_calls.batch, -1) == 0
    parts = [
        context.waits_in("starting"),
        context.waits_in("sampling", next_calls=is_first).scaled(first_use / (first_use + costs.typical_s + 1e-9)),
    ]
    if loader.settings.start_method != "fork":  # iter() then waits for the worker to read its dataset
        parts.append(starting_profile(rank, loader, loader.epochs.lost))
    launching, in_workers = rank.stacks.at_calls(loader.epochs.stack, loader.epochs.lost), Profile(parts)
    return in_workers if in_workers.total > launching.total / 2 else launching


def epoch_refill(context: LoaderContext) -> Iterator[Attribution]:
    loader, costs, epochs = context.loader, context.costs, context.loader.epochs
    if len(epochs) < 2 or context.setup.one_iterator:
        return
    obstacle = context.obstacle_to(across_epochs=True)
    can_wrap = not obstacle and prefetch_helps_across_epochs(context.rank, loader)
    if costs.head_s > costs.typical_s and not context.setup.head_is_kept:
        evidence = [message("epoch_refill.slow_first", extra=costs.head_s, typical=costs.typical_s)]
        if costs.recorded.workers and not costs.recorded.keeps_workers:
            evidence.append(message("epoch_refill.may_be_startup"))
        advice = message("epoch_refill.yield_or_wrap" if can_wrap else "epoch_refill.yield_early")
        fix = Fix(advice, context.bound(context.alone(head=0)), [message("epoch_refill.less_mixed")])
    else:
        evidence = [message("epoch_refill.none_ready", batches=float(epochs.batches.mean()), typical=costs.typical_s)]
        advice = message("epoch_refill.wrap_or_sampler" if can_wrap else "epoch_refill.long_sampler")
        fix = Fix(advice, context.gain(context.alone(across_epochs=True)), [message("epoch_refill.other_shuffles")])
        fix = edit_first(obstacle) if obstacle else fix
    profile = context.waits_in("sampling", "collating", "starting", next_calls=loader.next_calls.at_boundary)
    if not costs.recorded.workers:
        profile = Profile([profile, context.rank.stacks.spread(epochs.start, epochs.end, epochs.lost)])
    title = message("epoch_refill.title", loader=context.label)
    fixed = context.then(across_epochs=True, head=float(context.setup.head_is_kept))
    yield context.attribute("epoch_refill", title, fixed, profile, evidence, fix)
