"""Waits for the making of batches itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.storage import storage_of
from unstall.analysis.loaders.tags import tag_costs
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis.effects import why_not
from unstall.diagnosis.finding import Claim, Fix
from unstall.diagnosis.storage import storage_evidence
from unstall.diagnosis.suspect import Suspect
from unstall.simulation.gain import with_best_workers
from unstall.timeline.arrays import mean
from unstall.timeline.codes import ThreadState
from unstall.wording import counted, duration, milliseconds, percent

# A sample this cheap does no real work. In a large batch, a row of a DataFrame or an Arrow table is one too.
CHEAP_ROW_S, CHEAP_ROW_IN_A_LARGE_BATCH_S = 40e-6, 200e-6
SMALL_BATCH, LARGE_BATCH = 8, 128
LEFT_AFTER_BATCHING = 0.05
# Adding workers is offered first if it gives this much of what making the line free would.
WORKERS_GOOD_ENOUGH = 0.5
COSTLY_TAG_SHARE = 0.4
CACHE = "unstall.pipeline.DecodeCache(dataset, folder, key=...)"


def row_overhead(suspect: Suspect) -> Iterator[Claim]:
    loader, costs = suspect.loader, suspect.costs
    rows = mean(loader.fetched.samples.astype(float)) or 0
    cpu, blocked = costs.mean("sample_cpu", "collate_cpu"), costs.mean("sample_blocked", "collate_blocked")
    is_read_by_row = not np.isnan(loader.fetched.first).all()
    is_users_collate = not loader.settings.default_collate and costs.mean("collate_cpu") > cpu / 2
    cheap = CHEAP_ROW_IN_A_LARGE_BATCH_S if rows >= LARGE_BATCH else CHEAP_ROW_S
    if rows < SMALL_BATCH or not is_read_by_row or is_users_collate or blocked > cpu / 2 or cpu / rows > cheap:
        return
    batched = {"sampling": LEFT_AFTER_BATCHING, "collating": LEFT_AFTER_BATCHING}
    lost, batch_size = suspect.take(suspect.then(sampling=0, collating=0)), loader.settings.batch_size or round(rows)
    fix = (
        "Yield whole batches from the dataset, with batch_size=None."
        if loader.settings.iterable
        else f"Index whole batches: batch_size=None, sampler=BatchSampler(sampler, {batch_size}, drop_last=False)"
    )
    yield suspect.claim(
        "row_overhead",
        f"The {suspect.label} indexes and stacks its rows one at a time",
        lost,
        suspect.waits_in("sampling", "collating"),
        [f"A row takes only {duration(cpu / rows)}, with no I/O, but a batch's {rows:,.0f} take {duration(cpu)}."],
        Fix(
            fix,
            suspect.gain(suspect.alone(**batched)),
            side_effects=["The dataset must accept a list of indices."] * (not loader.settings.iterable),
        ),
    )


def no_workers(suspect: Suspect) -> Iterator[Claim]:
    loader, replay = suspect.loader, suspect.replay
    if suspect.setup.workers or not suspect.rank.has_model:
        return
    only_safe = suspect.obstacle_to(num_workers=1) is None  # if not, the time is lost all the same
    overlapped = with_best_workers(replay, suspect.then(across_epochs=False), suspect.number, only_safe)
    if not overlapped.setups[suspect.number].workers:
        return
    lost = suspect.take(overlapped)
    best = with_best_workers(replay, replay.recorded, suspect.number)
    fix = suspect.fix_by_settings(best if best != replay.recorded else overlapped)
    if not loader.settings.is_dataloader:
        fix = Fix(
            "Make batches while the model works: unstall.pipeline.Prefetch(batches), or a DataLoader with workers.",
            fix.gain,
        )
    cpu, blocked = (
        suspect.costs.mean("sample_cpu", "collate_cpu"),
        suspect.costs.mean("sample_blocked", "collate_blocked"),
    )
    yield suspect.claim(
        "no_workers",
        f"The {suspect.label} makes its batches in the training process",
        lost,
        suspect.waits_in("sampling", "collating"),
        [
            f"A batch takes {duration(cpu + blocked)} ({percent(cpu / max(cpu + blocked, 1e-9))} on CPU).",
            *_about_tags(suspect),
        ],
        fix,
    )


def slow_making(suspect: Suspect) -> Iterator[Claim]:
    """`collate`, `sample_io` and `sample_cpu` share what is left as they share a batch's time."""
    costs = suspect.costs
    lost = suspect.take(suspect.then(sampling=0, collating=0))
    parts = {
        _collate: costs.mean("collate_cpu", "collate_blocked"),
        _sample_io: costs.mean("sample_blocked"),
        _sample_cpu: costs.mean("sample_cpu"),
    }
    whole = sum(parts.values())
    for describe, seconds in parts.items():
        if whole and suspect.is_worth_saying(lost * seconds / whole):
            yield describe(
                suspect, lost * seconds / whole, f"{duration(seconds)} of the {duration(whole)} that a batch takes"
            )


def _collate(suspect: Suspect, lost: float, amount: str) -> Claim:
    return suspect.claim(
        "collate",
        f"Collating batches of the {suspect.label} is slow",
        lost,
        suspect.waits_in("collating"),
        [f"Collation is {amount}.", *_about_workers(suspect)],
        Fix(
            "Vectorise it: torch.stack, pad_sequence or one preallocated tensor, with no Python loop over elements.",
            suspect.gain(suspect.alone(collating=LEFT_AFTER_BATCHING)),
        ),
    )


def _sample_io(suspect: Suspect, lost: float, amount: str) -> Claim:
    profile = suspect.waits_in("sampling", states=(ThreadState.BLOCKED,))
    storage = storage_of(suspect.rank, suspect.loader)
    return suspect.claim(
        "sample_io",
        f"Samples of the {suspect.label} wait for I/O",
        lost,
        profile,
        [
            f"Reading samples is blocked, not computing, for {amount}.",
            *_about_tags(suspect),
            *storage_evidence(storage),
            *(() if storage.limit == "bandwidth" else _about_workers(suspect, needs_cores=False)),
        ],
        _workers_or(
            suspect,
            profile,
            "sample_blocked",
            f"Copy the data to a local disk, or keep it after the first epoch: {CACHE}",
        ),
    )


def _sample_cpu(suspect: Suspect, lost: float, amount: str) -> Claim:
    profile = suspect.waits_in("sampling", states=(ThreadState.ON_CPU,))
    return suspect.claim(
        "sample_cpu",
        f"Samples of the {suspect.label} cost too much CPU",
        lost,
        profile,
        [
            f"Sample code is on CPU for {amount}; this line is {percent(_top_share(profile))} of that.",
            *_about_tags(suspect),
            *_about_workers(suspect),
        ],
        _workers_or(
            suspect,
            profile,
            "sample_cpu",
            f"Make this line cheaper (a smaller input, or on the device), or cache it if it is not random: {CACHE}",
        ),
    )


def _about_tags(suspect: Suspect) -> Iterator[str]:
    loader = suspect.loader
    costs = tag_costs(loader.tag_counts(), loader.fetched)
    if costs and (costs[0].share or 0) >= COSTLY_TAG_SHARE:
        own = milliseconds(costs[0].own_ms)
        yield f"What is tagged {costs[0].name!r} takes {own} each, {percent(costs[0].share)} of that time."


def _about_workers(suspect: Suspect, needs_cores: bool = True) -> Iterator[str]:
    replay, was_offered = suspect.replay, suspect.setup.workers != suspect.costs.recorded.workers
    best = with_best_workers(replay, replay.recorded, suspect.number)
    if best == replay.recorded:
        wished = with_best_workers(replay, replay.recorded, suspect.number, only_safe=False).setups[suspect.number]
        if obstacle := suspect.obstacle_to(num_workers=wished.workers):
            if not was_offered or suspect.obstacle_to(num_workers=1) is None:
                yield f"{why_not(obstacle)} To allow more workers: {obstacle.edit}."
        elif needs_cores:
            yield f"More workers would not help on {counted(replay.recorded.cores.for_workers, 'core')}."
    elif not was_offered and (gain := suspect.gain(best)):
        yield f"The most that workers can give here is {gain.speedup:.2f}x, with {best.setups[suspect.number].workers}."


def _workers_or(suspect: Suspect, profile: Profile, part: str, advice: str) -> Fix:
    """More workers, which need no edit, unless removing the hottest line gives far more."""
    replay, costs = suspect.replay, suspect.costs
    removed = _top_share(profile) * costs.mean(part) / costs.mean("sample_cpu", "sample_blocked")
    without_line = suspect.alone(sampling=1 - removed)
    was_offered, is_saturated = suspect.setup.workers != costs.recorded.workers, (costs.lanes or np.inf) < np.inf
    more_workers = (
        replay.recorded if was_offered or is_saturated else with_best_workers(replay, replay.recorded, suspect.number)
    )
    now, by_line, by_workers = (replay.play(each).seconds for each in (replay.recorded, without_line, more_workers))
    if (
        costs.loader.settings.is_dataloader
        and more_workers != replay.recorded
        and now - by_workers >= WORKERS_GOOD_ENOUGH * (now - by_line)
    ):
        return suspect.fix_by_settings(more_workers, f"; or: {advice}")
    return Fix(advice, suspect.gain(without_line), side_effects=["The prediction is for a line that costs nothing."])


def _top_share(profile: Profile) -> float:
    hottest = profile.hottest()
    return hottest[0].lost_s / profile.total if hottest else 1.0
