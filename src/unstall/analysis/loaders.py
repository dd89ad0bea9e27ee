"""Each loader's epochs, pulls and batches, and what every wait was a wait for."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import chunks, count_before, max_by, order_by, place_in_group, ratio, sum_by, take
from unstall.analysis.batches import Makers
from unstall.analysis.joins import find, find_rows
from unstall.analysis.stacks import TRAINER, Stack
from unstall.store.columns import Array, Columns, is_sorted, selected
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN, Outcome

# The parts of a pull's duration. They add up to it.
WAIT_PARTS = ("sampler", "starting", "sampling", "collating", "handoff", "tail", "teardown")
# Those of a DataLoader that bear on its speed.
SETTINGS = ("batch_size", "num_workers", "prefetch_factor", "persistent_workers", "in_order", "pin_memory")


@dataclass(frozen=True, eq=False)
class Loader:
    """In every table, `epoch` is a row of `epochs`; `lost` is device idle time."""

    settings: facts.LoaderSettings
    created_at: Stack
    epochs: Columns
    pulls: Columns  # with WAIT_PARTS, the row of its `batch` and the `step` that used it, each -1 if none
    batches: Columns  # every fetch: also those that ended a stream, and those never pulled
    workers: Columns
    teardowns: Columns
    is_inner: bool  # pulled from inside another loader, or on another thread: its waits are not the trainer's

    @property
    def name(self) -> str:
        return self.settings.dataset

    @property
    def worker_count(self) -> int:
        return int(self.epochs.workers.max())

    @functools.cached_property
    def lost_s(self) -> float:
        return float(self.epochs.lost.sum() + self.pulls.lost.sum() + self.teardowns.lost.sum())

    @functools.cached_property
    def made(self) -> Columns:
        return selected(self.batches, self.batches.outcome == Outcome.BATCH)

    @functools.cached_property
    def delivered(self) -> Columns:
        return selected(self.pulls, self.pulls.outcome == Outcome.BATCH)

    @property
    def queued_share(self) -> float:
        """Of the time in which batches were being made: runnable, but not running."""
        made = self.made
        return float(np.nansum(made.run_queue) / max((made.end - made.start).sum(), 1e-9))

    def lost_in(self, part: str) -> Array:
        """Each pull's lost time, shared out as its duration was."""
        return np.asarray(getattr(self.pulls, part) * self._lost_share)

    @functools.cached_property
    def _lost_share(self) -> Array:
        return ratio(self.pulls.lost, self.pulls.end - self.pulls.start)


def with_losses(rows: Columns, calls: Columns, activity: int) -> Columns:
    """`rows` with the `lost`, `paused` and `at_boundary` of its outermost calls, and whether it `is_outermost`."""
    own, call = np.flatnonzero(calls.activity == activity), np.full(len(rows), -1)
    call[calls.row[own]] = own
    return rows.replace(
        lost=take(calls.lost, call, 0),
        paused=take(calls.paused, call, 0),
        at_boundary=take(calls.at_boundary, call, False),
        is_outermost=call >= 0,
    )


def build_loader(
    settings: facts.LoaderSettings,
    created_at: Stack,
    epochs: Columns,
    pulls: Columns,
    teardowns: Columns,
    makers: Makers,
    step_times: Array,
) -> Loader:
    """Its pulls lack WAIT_PARTS until `with_wait_parts`."""

    def own(rows: Columns) -> Columns:
        epoch = find(epochs.id, rows.epoch)
        return rows.replace(epoch=epoch).where(epoch >= 0)

    pulls, teardowns, batches, workers = map(own, (pulls, teardowns, makers.batches, makers.workers))
    is_batch = pulls.outcome == Outcome.BATCH
    batch = find_rows(*((rows.epoch, rows.worker, rows.seq) for rows in (batches, pulls)))
    pulls = pulls.replace(batch=np.where(pulls.outcome == Outcome.END, -1, batch), place=place_in_group(pulls.epoch))
    epochs = epochs.replace(
        batches=sum_by(pulls.epoch, is_batch, len(epochs)).astype(int),
        ran_out=sum_by(pulls.epoch, pulls.outcome == Outcome.END, len(epochs)) > 0,
        last_pull=np.fmax(max_by(pulls.epoch, pulls.end, len(epochs)), epochs.end),
    )
    step = np.full(len(pulls), -1)
    step[is_batch] = _steps_using(selected(pulls, is_batch), epochs, step_times)
    pulls = pulls.replace(step=step)
    return Loader(settings, created_at, epochs, pulls, batches, workers, teardowns, not pulls.is_outermost.any())


def _steps_using(pulls: Columns, epochs: Columns, step_times: Array) -> Array:
    """The next step to begin; but batches that were read ahead queue up, and each goes to a step of its own."""
    following = count_before(step_times, pulls.end)
    apart = pulls.epoch * (len(step_times) + len(pulls) + 1)  # so that the running maximum restarts in each epoch
    order = slice(None) if is_sorted(pulls.epoch) else order_by(pulls.epoch)
    queued = np.empty(len(pulls), dtype=np.int64)
    queued[order] = np.maximum.accumulate((following - pulls.place + apart)[order])
    queued += pulls.place - apart
    # If that runs past the epoch, it was not read ahead: each step takes several batches.
    steps_before_next = np.append(np.searchsorted(step_times, epochs.start[1:]), len(step_times))
    last_following = max_by(pulls.epoch, following, len(epochs))
    overrun = max_by(pulls.epoch, queued, len(epochs)) - np.fmax(steps_before_next - 1, last_following)
    is_read_ahead = overrun <= np.where(epochs.ran_out, 0, epochs.batches // 3)
    step = np.where(is_read_ahead[pulls.epoch], queued, following)
    return np.where(step < len(step_times), step, -1)


def with_wait_parts(loader: Loader) -> Loader:
    parts = _split_waits(loader.pulls, loader.epochs, loader.batches, loader.workers, loader.teardowns)
    return dataclasses.replace(loader, pulls=loader.pulls.replace(**parts))


def _split_waits(
    pulls: Columns, epochs: Columns, batches: Columns, workers: Columns, teardowns: Columns
) -> dict[str, Array]:
    def of_batch(column: Array, missing: float = np.nan) -> Array:
        return take(column, pulls.batch, missing)

    containing = np.searchsorted(pulls.start, teardowns.start) - 1
    containing[teardowns.end > take(pulls.end, containing, -np.inf)] = -1
    teardown = sum_by(containing, teardowns.end - teardowns.start, len(pulls))
    left = (pulls.end - pulls.start - pulls.sampler - teardown).clip(min=0)

    def claim(seconds: Array) -> Array:
        nonlocal left
        part: Array = np.minimum(np.fmax(seconds, 0), left)
        left -= part
        return part

    in_process = epochs.workers[pulls.epoch] == 0
    worker = find_rows((workers.epoch, workers.index), (pulls.epoch, pulls.worker))
    starting = claim(take(workers.ready, worker, np.nan) - pulls.start)
    making = claim(np.where(in_process, left, of_batch(batches.end) - pulls.start - starting))
    making[in_process & (pulls.outcome == Outcome.END)] = 0
    # To take a tensor over, the trainer needs its worker's GIL, and so waits for the making of the next batch.
    making += claim(np.minimum(_worker_busy_during(pulls, batches), left - (pulls.cpu - pulls.sampler).clip(min=0)))
    making_s = of_batch(batches.end - batches.start)
    collating, last_call = (making * ratio(of_batch(part, 0), making_s) for part in (batches.collate, batches.tail))

    # A pull also waits for the word of a worker whose stream has ended.
    ends = batches[(batches.outcome == Outcome.END) & (batches.worker != UNKNOWN)]
    during = np.searchsorted(pulls.start, ends.end) - 1
    during[(ends.end > take(pulls.end, during, -np.inf)) | (ends.epoch != take(pulls.epoch, during, -1))] = -1
    tail = claim(max_by(during, ends.end, len(pulls)) - pulls.start - starting - making)
    is_end = pulls.outcome == Outcome.END
    tail += np.where(is_end, pulls.end - pulls.start - pulls.sampler - teardown - tail, 0).clip(min=0)
    # With no record of the batch, all that is known is that it was being made.
    is_unknown = ~is_end & (pulls.batch < 0)
    return {
        "starting": starting,
        "sampling": making - collating - last_call + np.where(is_unknown, left, 0),
        "collating": collating,
        "handoff": np.where(is_end | is_unknown, 0, left),
        "tail": tail + last_call,
        "teardown": teardown,
    }


def _worker_busy_during(pulls: Columns, batches: Columns) -> Array:
    """For each pull, how long its worker ran on later batches while the one pulled was on its way."""
    process = take(batches.process, pulls.batch, TRAINER)
    made_at = np.maximum(pulls.start, take(batches.end, pulls.batch, np.inf)).clip(max=pulls.end)
    fetches = Columns(process=batches.process, start=batches.start, end=batches.end, blocked=batches.blocked)
    fetches = fetches.where(batches.process != TRAINER)
    if not len(fetches) or not len(pulls):
        return np.zeros(len(pulls))
    # The processes are laid end to end on one axis.
    origin = min(fetches.start.min(), pulls.start.min())
    span = max(fetches.end.max(), pulls.end.max()) - origin + 1
    fetches, order = fetches[order_by(fetches.process)], order_by(process)  # each process's are in order of time
    running = np.nan_to_num(fetches.end - fetches.start - fetches.blocked, copy=False)
    edges, so_far = np.empty((2, 2 * len(fetches)))
    edges[::2], edges[1::2] = (times - origin + fetches.process * span for times in (fetches.start, fetches.end))
    so_far[1::2] = np.cumsum(running)
    so_far[::2] = so_far[1::2] - running
    busy = np.empty(len(pulls))
    for rows in (order[part] for part in chunks(len(pulls))):
        before, after = (
            np.interp(at[rows] - origin + process[rows] * span, edges, so_far) for at in (made_at, pulls.end)
        )
        busy[rows] = after - before
    return busy


def delivered_counts(loader: Loader, column: str = "samples") -> Array:
    """For each pull that gave a batch; UNKNOWN where neither its worker nor the loader's settings tell."""
    fallback = (loader.settings.batch_size or UNKNOWN) if column == "samples" else UNKNOWN
    return take(getattr(loader.batches, column), loader.delivered.batch, fallback)
