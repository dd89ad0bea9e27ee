"""What each next() call was a wait for."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from unstall.timeline.arrays import count_before, max_by, ratio, sum_by, take
from unstall.timeline.codes import UNKNOWN, Outcome
from unstall.timeline.joins import find_rows
from unstall.timeline.loading import Batches, IterCalls, NextCalls, TeardownCalls, Workers
from unstall.timeline.model import MAIN
from unstall.timeline.table import Array, Floats, Table


@dataclass(frozen=True, eq=False)
class WaitParts(Table):
    """The seconds of each call, which add up to its duration."""

    sampler: Floats
    starting: Floats  # for its worker to get ready
    sampling: Floats  # for its samples to be read
    collating: Floats
    handoff: Floats
    tail: Floats  # for an iterable dataset to end
    teardown: Floats


WAIT_PARTS = tuple(field.name for field in dataclasses.fields(WaitParts))


def split_waits(
    calls: NextCalls, epochs: IterCalls, batches: Batches, workers: Workers, teardowns: TeardownCalls
) -> WaitParts:
    def of_batch(column: Array, missing: float = np.nan) -> Array:
        return take(column, calls.batch, missing)

    containing = count_before(calls.start, teardowns.start) - 1
    containing[teardowns.end > take(calls.end, containing, -np.inf)] = -1
    teardown = sum_by(containing, teardowns.seconds, len(calls))
    left = (calls.seconds - calls.sampler - teardown).clip(min=0)

    def up_to(seconds: Array) -> Array:
        """Takes that much of what is left of each call."""
        nonlocal left
        part: Array = np.minimum(np.fmax(seconds, 0), left)
        left -= part
        return part

    in_process, is_end = epochs.workers[calls.epoch] == 0, calls.outcome == Outcome.END
    worker = find_rows((workers.epoch, workers.index), (calls.epoch, calls.worker))
    starting = up_to(take(workers.ready, worker, np.nan) - calls.start)
    fetching = up_to(np.where(in_process, left, of_batch(batches.end) - calls.start - starting))
    fetching[in_process & is_end] = 0
    # To take a tensor over, the loop needs its worker's GIL, and so waits for the fetch of the next batch.
    fetching += up_to(np.minimum(_worker_busy_during(calls, batches), left - (calls.cpu - calls.sampler).clip(min=0)))
    fetch_s = of_batch(batches.seconds)
    collating, ending = (fetching * ratio(of_batch(part, 0), fetch_s) for part in (batches.collate, batches.tail))

    # A call also waits for the word of a worker whose stream has ended.
    ends = batches[(batches.outcome == Outcome.END) & (batches.worker != UNKNOWN)]
    during = count_before(calls.start, ends.end) - 1
    during[(ends.end > take(calls.end, during, -np.inf)) | (ends.epoch != take(calls.epoch, during, -1))] = -1
    tail = up_to(max_by(during, ends.end, len(calls)) - calls.start - starting - fetching)
    tail += np.where(is_end, calls.seconds - calls.sampler - teardown - tail, 0).clip(min=0)
    # With no record of the batch, all that is known is that it was being fetched.
    is_unknown = ~is_end & (calls.batch < 0)
    return WaitParts(
        sampler=calls.sampler,
        starting=starting,
        sampling=fetching - collating - ending + np.where(is_unknown, left, 0),
        collating=collating,
        handoff=np.where(is_end | is_unknown, 0, left),
        tail=tail + ending,
        teardown=teardown,
    )


def _worker_busy_during(calls: NextCalls, batches: Batches) -> Floats:
    """For each call, how long its worker ran on later batches while the one that it took was on its way."""
    rows = np.flatnonzero(batches.process != MAIN)
    if not len(rows) or not len(calls):
        return np.zeros(len(calls))
    rows = rows[np.argsort(batches.process[rows], kind="stable")]
    process = take(batches.process, calls.batch, MAIN)
    fetched_at = np.maximum(calls.start, take(batches.end, calls.batch, np.inf)).clip(max=calls.end)
    # The processes are laid end to end on one axis.
    origin = min(batches.start.min(), calls.start.min())
    length = max(batches.end.max(), calls.end.max()) - origin + 1
    running = np.nan_to_num((batches.seconds - batches.blocked)[rows], copy=False)
    edges, so_far = np.empty((2, 2 * len(rows)))
    edges[::2], edges[1::2] = ((at - origin + batches.process * length)[rows] for at in (batches.start, batches.end))
    so_far[1::2] = np.cumsum(running)
    so_far[::2] = so_far[1::2] - running
    order, busy = np.argsort(process, kind="stable"), np.empty(len(calls))  # np.interp is far quicker in order
    before, after = (
        np.interp((at - origin + process * length)[order], edges, so_far) for at in (fetched_at, calls.end)
    )
    busy[order] = after - before
    return busy
