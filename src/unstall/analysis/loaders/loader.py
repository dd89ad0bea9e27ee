"""A loader during the loop: its epochs and calls, the time lost in them, and the step that used each batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.calls import ChargedCalls
from unstall.analysis.loaders.waits import WaitParts, split_waits
from unstall.timeline.arrays import count_before, count_by, max_by, ratio, sum_by, take
from unstall.timeline.codes import UNKNOWN, Activity, Outcome
from unstall.timeline.facts import LoaderSettings
from unstall.timeline.loading import Batches, IterCalls, LoaderTimeline, NextCalls, Tags, TeardownCalls, Workers
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Array, Flags, Floats, Integers, Intervals

# Those of a DataLoader that bear on its speed.
SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "in_order", "pin_memory")


@dataclass(frozen=True, eq=False)
class Charged(Intervals):
    """Calls into a loader, with the device's idle time in each."""

    lost: Floats
    paused: Floats  # by the collector or the GIL
    is_outermost: Flags  # made by the training thread, and not inside another loader's call


@dataclass(frozen=True, eq=False)
class Epochs(IterCalls, Charged):
    batches: Integers
    ran_out: Flags
    last_call: Floats  # when that returned


@dataclass(frozen=True, eq=False)
class BatchWaits(NextCalls, Charged):
    place: Integers  # in its epoch
    at_boundary: Flags
    step: Integers  # that used its batch


@dataclass(frozen=True, eq=False)
class Teardowns(TeardownCalls, Charged):
    pass


@dataclass(frozen=True, eq=False)
class Loader:
    settings: LoaderSettings
    created_at: Stack
    epochs: Epochs
    next_calls: BatchWaits
    teardowns: Teardowns
    batches: Batches
    workers: Workers
    tags: Tags
    tag_names: Sequence[str]
    slow_files: Mapping[int, str]

    @property
    def name(self) -> str:
        return self.settings.dataset

    @property
    def worker_count(self) -> int:
        return int(self.epochs.workers.max())

    @functools.cached_property
    def is_inner(self) -> bool:
        """It is read inside another loader, or on another thread, so its waits are not the loop's."""
        return not self.next_calls.is_outermost.any()

    @functools.cached_property
    def lost_s(self) -> float:
        return float(self.epochs.lost.sum() + self.next_calls.lost.sum() + self.teardowns.lost.sum())

    @functools.cached_property
    def fetched(self) -> Batches:
        """The fetches that gave a batch."""
        return self.batches[self.batches.outcome == Outcome.BATCH]

    @functools.cached_property
    def delivered(self) -> BatchWaits:
        return self.next_calls[self.next_calls.outcome == Outcome.BATCH]

    @functools.cached_property
    def is_read_whole(self) -> Flags:
        """For each epoch. A loop that counts up to `len()` never sees the end, but its workers fetch nothing more."""
        epochs = self.epochs
        fetches_ahead = epochs.workers * (self.settings.prefetch_factor or 0) > 1
        took_all = (count_by(self.fetched.epoch, len(epochs)) == epochs.batches) & (epochs.batches > 0)
        return np.asarray(epochs.ran_out | (fetches_ahead & took_all))

    @functools.cached_property
    def wait_parts(self) -> WaitParts:
        return split_waits(self.next_calls, self.epochs, self.batches, self.workers, self.teardowns)

    @property
    def queued_share(self) -> float:
        """Of the time in which batches were being fetched: runnable, but not running."""
        return float(np.nansum(self.fetched.run_queue) / max(self.fetched.seconds.sum(), 1e-9))

    def lost_in(self, part: str) -> Floats:
        """Each next() call's lost time in one of its `wait_parts`, shared out as its duration was."""
        return np.asarray(getattr(self.wait_parts, part) * self._lost_share)

    @functools.cached_property
    def _lost_share(self) -> Floats:
        return ratio(self.next_calls.lost, self.next_calls.seconds)

    def delivered_counts(self, column: str = "samples") -> Integers:
        """For each batch that was delivered; UNKNOWN where neither its worker nor the loader's settings tell."""
        fallback = (self.settings.batch_size or UNKNOWN) if column == "samples" else UNKNOWN
        return take(getattr(self.batches, column), self.delivered.batch, fallback)

    def tag_counts(self, rows: Array | None = None) -> dict[str, Floats]:
        """Each tag's count in these rows of `batches`, by default the `fetched` ones."""
        rows = self.batches.outcome == Outcome.BATCH if rows is None else rows
        by_name = {self.tag_names[name]: self.tags[self.tags.name == name] for name in np.unique(self.tags.name)}
        return {name: sum_by(own.batch, own.count, len(self.batches))[rows] for name, own in sorted(by_name.items())}


def loader_of(
    source: LoaderTimeline, places: Integers, calls: ChargedCalls, step_times: Array, known_from: float
) -> Loader:
    """`calls` are its own outermost ones."""

    def call_of(rows: Intervals, activity: int) -> Integers:
        own, call = np.flatnonzero(calls.activity == activity), np.full(len(rows), -1)
        call[calls.row[own]] = own
        return call

    def charges(call: Integers) -> dict[str, Array]:
        return {"lost": take(calls.lost, call, 0), "paused": take(calls.paused, call, 0), "is_outermost": call >= 0}

    waits, count = source.next_calls, len(source.epochs)
    is_batch, call = waits.outcome == Outcome.BATCH, call_of(waits, Activity.NEXT)
    epochs = Epochs(
        **vars(source.epochs),
        **charges(call_of(source.epochs, Activity.ITER)),
        batches=count_by(waits.epoch[is_batch], count),
        # Ranks keep different parts of an epoch whose start was let go, which must not read as different lengths.
        ran_out=(count_by(waits.epoch[waits.outcome == Outcome.END], count) > 0) & (source.epochs.start >= known_from),
        last_call=np.fmax(max_by(waits.epoch, waits.end, count), source.epochs.end),
    )
    step = np.full(len(waits), -1)
    step[is_batch] = _steps_using(waits.end[is_batch], waits.epoch[is_batch], places[is_batch], epochs, step_times)
    return Loader(
        source.settings,
        source.created_at,
        epochs,
        BatchWaits(
            **vars(waits), **charges(call), place=places, at_boundary=take(calls.at_boundary, call, 0), step=step
        ),
        Teardowns(**vars(source.teardowns), **charges(call_of(source.teardowns, Activity.TEARDOWN))),
        source.batches,
        source.workers,
        source.tags,
        source.tag_names,
        source.slow_files,
    )


def _steps_using(delivered_at: Array, epoch: Array, place: Array, epochs: Epochs, step_times: Array) -> Integers:
    """The next step to begin; but batches that were read ahead queue up, and each goes to a step of its own."""
    following = count_before(step_times, delivered_at)
    apart = epoch * (len(step_times) + int(place.max(initial=0)) + 2)  # so the running maximum restarts in each epoch
    order, queued = np.argsort(epoch, kind="stable"), np.empty(len(epoch), dtype=np.int64)
    queued[order] = np.maximum.accumulate((following - place + apart)[order])
    queued += place - apart
    # If that runs past the epoch, it was not read ahead: each step takes several batches.
    steps_before_next = np.append(count_before(step_times, epochs.start[1:]), len(step_times))
    last_following = max_by(epoch, following, len(epochs))
    overrun = max_by(epoch, queued, len(epochs)) - np.fmax(steps_before_next - 1, last_following)
    is_read_ahead = overrun <= np.where(epochs.ran_out, 0, epochs.batches // 3)
    step = np.where(is_read_ahead[epoch], queued, following)
    return np.where(step < len(step_times), step, -1)
