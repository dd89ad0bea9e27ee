"""The training thread's calls into its loaders during the loop, and the time that was lost in each."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.idle import Spans
from unstall.timeline.arrays import count_before, count_by, is_among, place_in_group, renumbered, sum_by, take
from unstall.timeline.codes import LOADING, Activity, Category, Outcome
from unstall.timeline.loading import IterCalls, LoaderTimeline, NextCalls, TeardownCalls
from unstall.timeline.model import Timeline
from unstall.timeline.table import Codes, Flags, Floats, Integers, Intervals


@dataclass(frozen=True, eq=False)
class Calls(Intervals):
    """Each iter(), next() and teardown that is not inside another."""

    loader: Integers
    activity: Codes
    row: Integers  # in that loader's table for the activity
    at_boundary: Flags


@dataclass(frozen=True, eq=False)
class ChargedCalls(Calls):
    lost: Floats
    paused: Floats  # by the collector or the GIL, which is not the loader's doing


def loaders_within(timeline: Timeline, start: float, end: float) -> list[LoaderTimeline]:
    """With only their calls between two instants, and the epochs that those belong to."""
    return [cut for loader in timeline.loaders if len((cut := _within(loader, start, end)).epochs)]


def _within(loader: LoaderTimeline, start: float, end: float) -> LoaderTimeline:
    epochs, calls, teardowns, workers = loader.epochs, loader.next_calls, loader.teardowns, loader.workers
    calls = calls[(calls.end > start) & (calls.start < end)]
    is_kept = (count_by(calls.epoch, len(epochs)) > 0) | ((epochs.start >= start) & (epochs.start < end))
    teardowns = teardowns[(teardowns.end > start) & (teardowns.start < end) & is_kept[teardowns.epoch]]
    if is_kept.all():
        return dataclasses.replace(loader, next_calls=calls, teardowns=teardowns)
    has_batch, tags = is_kept[loader.batches.epoch], loader.tags
    batches, workers, tags = loader.batches[has_batch], workers[is_kept[workers.epoch]], tags[has_batch[tags.batch]]
    return dataclasses.replace(
        loader,
        epochs=epochs[is_kept],
        next_calls=calls.replace(epoch=renumbered(calls.epoch, is_kept), batch=renumbered(calls.batch, has_batch)),
        teardowns=teardowns.replace(epoch=renumbered(teardowns.epoch, is_kept)),
        workers=workers.replace(epoch=renumbered(workers.epoch, is_kept)),
        batches=batches.replace(epoch=renumbered(batches.epoch, is_kept)),
        tags=tags.replace(batch=renumbered(tags.batch, has_batch)),
    )


def places_in_epoch(loader: LoaderTimeline, known_from: float) -> Integers:
    """Of each next() call. The first that are left of an epoch whose start was let go are not its first ones."""
    calls, epochs = loader.next_calls, loader.epochs
    places = place_in_group(calls.epoch)
    firsts = calls[(places == 0) & (calls.seq > 0)].epoch
    is_cut = (count_by(firsts, len(epochs)) > 0) & (epochs.start < known_from)
    return np.asarray(places + (is_cut * epochs.workers.clip(min=1))[calls.epoch]) if is_cut.any() else places


def is_at_boundary(calls: NextCalls, places: Integers, epochs: IterCalls) -> Flags:
    """An epoch's last call, and its first to each worker, while the pipeline fills."""
    return np.asarray((calls.outcome == Outcome.END) | (places < epochs.workers.clip(min=1)[calls.epoch]))


def outermost_calls(loaders: Sequence[LoaderTimeline], places: Sequence[Integers], thread: int) -> Calls:
    def own(
        number: int, activity: int, rows: IterCalls | NextCalls | TeardownCalls, at_boundary: Flags | bool
    ) -> Calls:
        columns = {"loader": number, "activity": activity, "row": np.arange(len(rows)), "at_boundary": at_boundary}
        return Calls.of(start=rows.start, end=rows.end, **columns)[rows.thread == thread]  # type: ignore[arg-type]

    calls = Calls.join(
        part
        for number, (loader, place) in enumerate(zip(loaders, places, strict=True))
        for part in (
            own(number, Activity.ITER, loader.epochs, True),
            own(number, Activity.NEXT, loader.next_calls, is_at_boundary(loader.next_calls, place, loader.epochs)),
            own(number, Activity.TEARDOWN, loader.teardowns, True),
        )
    )
    calls = calls.sorted_by(calls.start)
    covered_until = np.append(-np.inf, np.maximum.accumulate(calls.end))[:-1]
    return calls[calls.start >= covered_until]


def charged(calls: Calls, spans: Spans) -> ChargedCalls:
    inside = spans[is_among(spans.activity, LOADING)]
    call = count_before(calls.start, inside.end) - 1
    call[inside.start >= take(calls.end, call, -np.inf)] = -1  # a call that never returned has no row
    is_gc = inside.category == Category.gc
    return ChargedCalls(
        **vars(calls),
        lost=sum_by(call, np.where(is_gc, 0, inside.lost - inside.gil), len(calls)),
        paused=sum_by(call, np.where(is_gc, inside.seconds, inside.gil), len(calls)),
    )


def batch_times(loaders: Sequence[LoaderTimeline], calls: Calls) -> Floats:
    """When each batch was handed to the loop."""
    gave_batch = np.zeros(len(calls), dtype=bool)
    for number, loader in enumerate(loaders):
        own = (calls.loader == number) & (calls.activity == Activity.NEXT)
        gave_batch[own] = loader.next_calls.outcome[calls.row[own]] == Outcome.BATCH
    return calls.end[gave_batch]
