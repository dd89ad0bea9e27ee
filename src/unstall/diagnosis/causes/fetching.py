"""Waits for the fetching of batches itself."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.parts import Part, only_hands_over, parts_of
from unstall.analysis.loaders.storage import Storage, storage_of
from unstall.analysis.loaders.tags import tag_costs
from unstall.analysis.stacks.profile import RUNNING_OR_BLOCKED, Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.causes.prefetching import draws_globally
from unstall.diagnosis.context import LoaderContext
from unstall.diagnosis.gains import with_best_workers
from unstall.diagnosis.settings import why_not
from unstall.messages import Message, message
from unstall.simulation.typical import pace_of
from unstall.timeline.arrays import mean
from unstall.timeline.codes import ThreadState
from unstall.timeline.stacks import Stack, packages_of

TOO_SLOW_TO_FETCH = ("no_workers", "sample_cpu", "sample_io", "collate")
_TABLE_LIBRARIES = {"pandas", "pyarrow", "polars", "datasets"}
_EPOCHS_NAMED = 3
_PARTS_NAMED = 4
_ON_CPU, _BLOCKED = ("sample_cpu", "collate_cpu"), ("sample_blocked", "collate_blocked")
_Account = tuple[Message, Profile, list[Message], Fix]  # a title, the lines, the evidence and the fix


def row_overhead(context: LoaderContext) -> Iterator[Attribution]:
    loader, costs = context.loader, context.costs
    rows, cpu = mean(loader.fetched.samples.astype(float)) or 0, costs.mean(*_ON_CPU)
    is_read_by_row = not np.isnan(loader.fetched.first).all()
    is_users_collate = not loader.settings.default_collate and costs.mean("collate_cpu") > cpu / 2
    if rows < thresholds.FEWEST_ROWS or not is_read_by_row or is_users_collate or costs.mean(*_BLOCKED) > cpu / 2:
        return
    if cpu / rows > thresholds.CHEAP_ROW_S * pace_of(context.replay.machine) and not _mostly_indexes_a_table(context):
        return
    profile = context.waits_in("sampling", "collating")
    left = thresholds.LEFT_AFTER_BATCHING
    gain = context.gain(context.alone(sampling=left, collating=left))
    if loader.settings.iterable:
        fix = Fix(message("row_overhead.yield_batches"), gain)
    else:
        advice = message("row_overhead.index_batches", size=loader.settings.batch_size or round(rows))
        fix = Fix(advice, gain, [message("row_overhead.takes_lists")])
    title = message("row_overhead.title", loader=context.label)
    evidence = message("row_overhead.cost", row=cpu / rows, rows=rows, batch=cpu)
    yield context.attribute("row_overhead", title, context.then(sampling=0, collating=0), profile, [evidence], fix)


def _mostly_indexes_a_table(context: LoaderContext) -> bool:
    """A row of a DataFrame or an Arrow table costs far more than one of an array, and is no more work."""
    if not (stacks := set(filter(_indexes_a_table, context.rank.timeline.stacks))):
        return False
    profile = context.waits_in("sampling", "collating")
    indexing = sum(sum(seconds) for stack, seconds in profile.seconds.items() if stack in stacks)
    return indexing > thresholds.TABLE_INDEXING_SHARE * profile.total


def _indexes_a_table(stack: Stack) -> bool:
    """Inside a table's `__getitem__`, and not in a decoder or a transform that it calls."""
    for line in stack:
        packages = packages_of([line])
        if packages.isdisjoint({*_TABLE_LIBRARIES, "numpy"}):
            return False
        if line.function == "__getitem__" and not packages.isdisjoint(_TABLE_LIBRARIES):
            return True
    return False


def no_workers(context: LoaderContext) -> Iterator[Attribution]:
    replay, number = context.replay, context.number
    if context.setup.workers or not context.rank.has_model:
        return
    only_safe = context.obstacle_to(num_workers=1) is None  # if not, the time is lost all the same
    overlapped = with_best_workers(replay, context.then(across_epochs=False), number, only_safe)
    if not overlapped.setups[number].workers:
        return
    best = with_best_workers(replay, replay.recorded, number)
    fix = context.fix_by_settings(best if best != replay.recorded else overlapped)
    cpu, blocked = context.costs.mean(*_ON_CPU), context.costs.mean(*_BLOCKED)
    profile = context.waits_in("sampling", "collating")
    if not context.loader.settings.is_dataloader:
        # A thread gains little where loading holds the GIL, or must wait its turn at a global generator.
        thread_helps = blocked >= cpu and not draws_globally(context.rank, profile.seconds)
        fix = Fix(message("no_workers.thread_or_workers" if thread_helps else "no_workers.use_workers"), fix.gain)
    title = message("no_workers.title", loader=context.label)
    cost = message("no_workers.cost", seconds=cpu + blocked, on_cpu=cpu / max(cpu + blocked, 1e-9))
    yield context.attribute(
        "no_workers", title, overlapped, profile, [cost, *_about_parts(profile), *_about_tags(context)], fix
    )


def slow_fetches(context: LoaderContext) -> Iterator[Attribution]:
    """`collate`, `sample_io` and `sample_cpu` share what is left as they share a batch's time."""
    costs, free = context.costs, context.then(sampling=0, collating=0)
    parts = [
        ("collate", _collate, costs.mean("collate_cpu", "collate_blocked")),
        ("sample_io", _sample_io, costs.mean("sample_blocked")),
        ("sample_cpu", _sample_cpu, costs.mean("sample_cpu")),
    ]
    whole, largest = (combine([seconds for _, _, seconds in parts]) for combine in (np.sum, np.max))
    for cause, describe, seconds in parts:
        # The largest counts even if it saves nothing, since its fix uncovers what other loaders lose.
        if seconds and (seconds == largest or context.is_worth_saying(context.saving(free) * seconds / whole)):
            title, profile, evidence, fix = describe(context, message("fetch.part", seconds=seconds, whole=whole))
            yield context.attribute(cause, title, free, profile, evidence, fix, share=float(seconds / whole))


def _collate(context: LoaderContext, part: Message) -> _Account:
    profile = context.waits_in("collating")
    return (
        message("collate.title", loader=context.label),
        profile,
        [message("collate.cost", part=part), *_about_parts(profile), *_about_workers(context)],
        Fix(message("collate.fix"), context.bound(context.alone(collating=thresholds.LEFT_AFTER_BATCHING))),
    )


def _sample_io(context: LoaderContext, part: Message) -> _Account:
    profile = context.waits_in("sampling", states=(ThreadState.BLOCKED,))
    storage = storage_of(context.rank, context.loader)
    evidence = [
        message("sample_io.cost", part=part),
        *_about_parts(profile),
        *_about_tags(context),
        *_about_storage(storage),
    ]
    if storage.limit != "bandwidth":
        evidence += _about_workers(context, needs_cores=False)
    fix = _workers_or(context, profile, "sample_blocked", message("sample_io.fix"))
    return message("sample_io.title", loader=context.label), profile, evidence, fix


def _sample_cpu(context: LoaderContext, part: Message) -> _Account:
    fetched = context.loader.fetched
    # Where a program or a pool of threads does the work, the line that started it is blocked meanwhile.
    is_delegated = context.costs.mean(*_ON_CPU) > 2 * (mean((fetched.cpu - fetched.program_cpu).clip(min=0)) or 0)
    profile = context.waits_in("sampling", states=RUNNING_OR_BLOCKED if is_delegated else (ThreadState.ON_CPU,))
    cost, costliest = message("sample_cpu.cost", part=part, share=_top_share(profile)), message("fetch.this_line")
    if parts := _parts_beneath(profile):
        cost, costliest = message("sample_cpu.whole_cost", part=part), _name_of(parts[0][0])
    evidence = [
        cost,
        *_about_parts(profile),
        *_about_programs(context),
        *_about_tags(context),
        *_about_workers(context),
    ]
    fix = _workers_or(context, profile, "sample_cpu", message("sample_cpu.fix", what=costliest))
    return message("sample_cpu.title", loader=context.label), profile, evidence, fix


def _parts_beneath(profile: Profile) -> list[tuple[Part, float]]:
    """Where they say more than the hottest line does: it only hands over to a library, or runs several transforms."""
    hottest, parts = profile.hottest(), parts_of(profile)
    if not hottest or not parts:
        return []
    is_divided = parts[0][1] < thresholds.ONE_PART_SHARE * hottest[0].lost_s / profile.total
    return parts if is_divided or only_hands_over(tuple(hottest[0].stack)) else []


def _about_parts(profile: Profile) -> Iterator[Message]:
    percents = [(part, round(100 * share)) for part, share in _parts_beneath(profile)[:_PARTS_NAMED]]
    percents = [(part, percent) for part, percent in percents if percent >= 100 * thresholds.NAMED_PART_SHARE]
    named = [message("fetch.part_share", name=_name_of(part), percent=percent) for part, percent in percents]
    if named:
        rest = 100 - sum(percent for _, percent in percents)
        yield message("fetch.parts", parts=named + [message("fetch.rest", percent=rest)] * (rest > 0))


def _name_of(part: Part) -> Message:
    if part.is_decoder:
        return message("fetch.decoder", package=part.package)
    if part.package:
        return message("fetch.in_library", name=part.name, package=part.package)
    return message("fetch.own_line", place=part.name)


def _about_programs(context: LoaderContext) -> Iterator[Message]:
    seconds = float(context.loader.fetched.program_cpu.mean())
    if seconds >= thresholds.NAMED_PLACE_SHARE * context.costs.mean("sample_cpu"):
        yield message("fetch.programs", seconds=seconds)


def _about_tags(context: LoaderContext) -> Iterator[Message]:
    for tag in tag_costs(context.loader.tag_counts(), context.loader.fetched)[:1]:
        if (tag.share or 0) >= thresholds.COSTLY_TAG_SHARE:
            yield message("fetch.tag", name=tag.name, ms=tag.own_ms, share=tag.share)


def _about_storage(storage: Storage) -> Iterator[Message]:
    if places := [each for each in storage.places if each.share >= thresholds.NAMED_PLACE_SHARE]:
        named = [message("storage.mount" if each.mount else "storage.place", place=each) for each in places]
        yield message("storage.blocked_on", places=named)
    rates = []
    if (storage.read_bytes_per_s or 0) >= thresholds.SMALLEST_READ_RATE:
        rates.append(message("storage.reads", storage=storage))
        if storage.read_per_byte_delivered:
            rates.append(message("storage.amplification", storage=storage))
    if (storage.opens_per_sample or 0) >= thresholds.FEWEST_OPENS_A_SAMPLE:
        rates.append(message("storage.opens", storage=storage))
    if rates:
        yield message("storage.rates", rates=rates)
    if rates and any(place.kind in ("disk", "mapped") for place in storage.places):
        epochs = [
            message("storage.epoch", share=each.disk_bytes / max(each.read_bytes, each.disk_bytes), number=each.number)
            for each in storage.epochs[:_EPOCHS_NAMED]
            if each.read_bytes or each.disk_bytes
        ]
        yield message("storage.uncached", epochs=epochs)
    yield message("storage.limit", limit=storage.limit)


def _about_workers(context: LoaderContext, needs_cores: bool = True) -> Iterator[Message]:
    replay, number = context.replay, context.number
    was_offered = context.setup.workers != context.costs.recorded.workers
    best = with_best_workers(replay, replay.recorded, number)
    if best == replay.recorded:
        wished = with_best_workers(replay, replay.recorded, number, only_safe=False).setups[number]
        if obstacle := context.obstacle_to(num_workers=wished.workers):
            if not was_offered or context.obstacle_to(num_workers=1) is None:
                yield message("workers.unsafe", why=why_not(obstacle), obstacle=obstacle)
        elif needs_cores:
            yield message("workers.no_cores", cores=replay.recorded.cores.for_workers)
    elif not was_offered and (gain := context.gain(best)):
        yield message("workers.best", speedup=gain.speedup, workers=best.setups[number].workers)


def _workers_or(context: LoaderContext, profile: Profile, part: str, advice: Message) -> Fix:
    """More workers, which need no edit, unless removing the hottest line gives far more."""
    replay, costs = context.replay, context.costs
    removed = _top_share(profile) * costs.mean(part) / costs.mean("sample_cpu", "sample_blocked")
    without_line = context.alone(sampling=1 - removed)
    was_offered, is_saturated = context.setup.workers != costs.recorded.workers, (costs.lanes or np.inf) < np.inf
    if costs.loader.settings.is_dataloader and not was_offered and not is_saturated:
        more = with_best_workers(replay, replay.recorded, context.number)
        now, by_line, by_workers = (replay.play(each).seconds for each in (replay.recorded, without_line, more))
        if more != replay.recorded and now - by_workers >= thresholds.WORKERS_GOOD_ENOUGH * (now - by_line):
            return context.fix_by_settings(more, advice)
    return Fix(advice, context.bound(without_line))


def _top_share(profile: Profile) -> float:
    if parts := _parts_beneath(profile):
        return parts[0][1]
    hottest = profile.hottest()
    return hottest[0].lost_s / profile.total if hottest else 1.0
