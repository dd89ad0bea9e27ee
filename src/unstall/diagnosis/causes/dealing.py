"""Waits that come from how work is dealt out to workers and taken back, not from the work itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.summary import slowest_samples
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.effects import batch_bytes
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.suspect import Suspect
from unstall.simulation.handoff import LARGE_BATCH_BYTES
from unstall.timeline.arrays import mean, sum_by
from unstall.timeline.codes import Stage
from unstall.wording import counted, duration, milliseconds, size

OUTLIER_TIMES_TYPICAL = 3
MOST_OUTLIERS_SHARE = 0.3
DEEP_PREFETCH = 16
WORKERS_NAMED = 8
MANY_TENSORS = 6
# A batch of a few small tensors crosses in a millisecond or two, which matters only when steps are about as short.
SLOW_HANDOFF_S = 0.005
ORDINARY_HANDOFF_SHARE = 0.15


def sampler(suspect: Suspect) -> Iterator[Claim]:
    loader = suspect.loader
    epochs = loader.epochs
    seconds = float(loader.next_calls.sampler.sum() + epochs.sampler.sum())
    if not suspect.is_worth_saying(seconds):
        return
    lost = suspect.take(suspect.then(sampler=0))
    starting = np.minimum(epochs.lost, epochs.sampler)
    at_start = suspect.rank.stacks.spread(epochs.start, epochs.end, starting, stages=(Stage.SAMPLER,))
    yield suspect.claim(
        "sampler",
        f"The sampler of the {suspect.label} is slow",
        lost,
        Profile([suspect.waits_in("sampler"), at_start]),
        [
            f"{loader.settings.sampler or 'It'} takes {duration(seconds / len(loader.delivered))} a batch.",
            "Samplers run in the training process, so more workers do not help.",
        ],
        Fix(
            "Work the order out once, before training, and only shuffle it for each epoch.",
            suspect.gain(suspect.alone(sampler=0)),
        ),
    )


def idle_workers(suspect: Suspect) -> Iterator[Claim]:
    if not suspect.costs.is_uneven:
        return
    loader, workers = suspect.loader, suspect.costs.recorded.workers
    lost = suspect.take(suspect.then(even_shards=True))
    fetched = sum_by(loader.fetched.worker, np.ones(len(loader.fetched)), workers)
    counts = ", ".join(f"{count:,.0f}" for count in fetched[:WORKERS_NAMED]) + (
        ", ..." if workers > WORKERS_NAMED else ""
    )
    yield suspect.claim(
        "idle_workers",
        f"Some workers of the {suspect.label} have little or nothing to read",
        lost,
        suspect.waits_in("sampling"),
        [
            f"Batches made by each of its {workers} workers: {counts}.",
            "More workers would have nothing to read either.",
        ],
        Fix(
            f"Split the data into shards of like size, a multiple of {workers} for each rank.",
            suspect.gain(suspect.alone(even_shards=True)),
            side_effects=["Batches then come from several shards in turn, so their order changes."],
        ),
    )


def slow_outliers(suspect: Suspect) -> Iterator[Claim]:
    loader, costs, setup = suspect.loader, suspect.costs, suspect.setup
    if not setup.workers:
        return
    step_s = (suspect.rank.loop_s - loader.lost_s) / len(loader.delivered)
    limit = max(OUTLIER_TIMES_TYPICAL * costs.typical_s, costs.typical_s + step_s)
    seconds = costs.seconds[loader.next_calls.batch]
    is_slow = seconds > limit
    if not is_slow.any() or is_slow.sum() > MOST_OUTLIERS_SHARE * len(loader.delivered):
        return
    depth = max(DEEP_PREFETCH, 2 * setup.prefetch)
    # Only as far as other batches could have gone ahead; beyond that the slow ones are simply too much work.
    lost = suspect.take(
        min(suspect.then(longest_batch_s=limit), suspect.then(in_order=False, prefetch=depth), key=suspect.saving)
    )
    if not suspect.is_worth_saying(lost):
        return
    fixes = [suspect.alone(prefetch=depth)]  # first, since it changes nothing that is trained on
    if loader.settings.in_order and setup.workers > 1 and not suspect.obstacle_to(in_order=False):
        fixes += [suspect.alone(in_order=False), suspect.alone(in_order=False, prefetch=depth)]
    times = [suspect.replay.play(fix).seconds for fix in fixes]
    fix = next(fix for fix, time in zip(fixes, times, strict=True) if time <= 1.05 * min(times))
    evidence = [
        f"{counted(int(is_slow.sum()), 'batch', 'batches')} of {len(loader.delivered):,} took "
        f"{duration(float(seconds[is_slow].mean()))} where a typical one takes {duration(costs.typical_s)}, "
        "and the batches behind them had to wait."
    ]
    if named := [
        f"{each.index} ({milliseconds(each.ms)})" for each in slowest_samples(loader) if each.index is not None
    ]:
        evidence.append(f"Slowest samples, by index: {', '.join(named)}.")
    yield suspect.claim(
        "slow_outliers",
        f"Rare slow batches of the {suspect.label} hold back the rest",
        lost,
        suspect.waits_in("sampling", "collating", next_calls=is_slow),
        evidence,
        suspect.fix_by_settings(fix, "; or repair those samples."),
    )


def handoff(suspect: Suspect) -> Iterator[Claim]:
    loader, costs = suspect.loader, suspect.costs
    if not suspect.setup.workers:
        return
    tensors, nbytes, crossing = mean(loader.fetched.tensors.astype(float)) or 0, batch_bytes(costs), costs.handoff
    receive = crossing.receive_cpu + crossing.receive_blocked
    is_ordinary = False
    if tensors >= MANY_TENSORS:
        left, text = 1 / tensors, "Pack each batch into a few tensors in collate_fn (stack, pad or cat, with offsets)."
    elif nbytes >= LARGE_BATCH_BYTES:
        left, text = 0.25, "Send fewer bytes: uint8 or a crop, converted on the device; tensors, not arrays or lists."
    elif receive + crossing.send_cpu >= SLOW_HANDOFF_S:
        left, text = 0.1, "Return a few tensors from collate_fn, and not Python objects, which are pickled one by one."
    elif receive * len(loader.delivered) >= ORDINARY_HANDOFF_SHARE * suspect.rank.loop_s:
        left, text = 0.5, "Use larger batches, or receive them on a thread: unstall.pipeline.Prefetch(loader)"
        is_ordinary = True
    else:
        return
    is_better_without = suspect.saving(suspect.then(workers=0)) > suspect.saving(suspect.then(handoff=left))
    lost = suspect.take(suspect.then(handoff=left if is_ordinary and not is_better_without else 0))
    freeing = suspect.take_freeing(crossing.unmapping)
    fix = Fix(text, suspect.gain(suspect.alone(handoff=left), freeing * (1 - left)))
    if is_better_without and not suspect.obstacle_to(num_workers=0):
        fix = suspect.fix_by_settings(suspect.alone(workers=0), f"; or: {text}")
    yield suspect.claim(
        "handoff",
        f"Batches of the {suspect.label} are slow to cross from workers to the trainer",
        lost + freeing,
        suspect.waits_in("handoff", *["collating"] * (crossing.sharing > 0)),
        [
            f"A batch is {counted(tensors, 'tensor')} and {size(nbytes)}. It takes {duration(crossing.send_cpu)} to "
            f"send and {duration(receive)} to receive, and {duration(costs.typical_s)} to make.",
            "The trainer receives batches one at a time, so more workers do not help.",
        ],
        fix,
    )
