"""Joins what workers recorded to the trainer's epochs and pulls."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import last_where, take
from unstall.analysis.joins import find, find_rows
from unstall.analysis.stacks import TRAINER
from unstall.store.columns import Columns
from unstall.store.reader import ProcessLog, rows_of
from unstall.store.tables import BATCHES, EPOCH_WORKERS, FETCHERS, SENDS
from unstall.timeline.codes import UNKNOWN, Outcome

_FETCHER_COLUMNS = {"opening": "start", "ready": "end", "cpu": "cpu", "run_queue": "run_queue"}


@dataclass(frozen=True)
class Makers:
    """Who made a trainer's batches. `epoch` columns hold epoch ids."""

    logs: list[ProcessLog]  # the trainer's, then its workers'; `process` columns index this
    workers: Columns  # one row for each worker in each epoch
    batches: Columns


def join_makers(
    trainer: ProcessLog, epochs: Columns, pulls: Columns, worker_logs: dict[int, list[ProcessLog]]
) -> Makers:
    """`worker_logs` holds the workers of the trainer's host, by process id."""
    workers = trainer.rows(EPOCH_WORKERS)
    workers = workers[find(epochs.id, workers.epoch) >= 0]
    of_epoch = epochs[find(epochs.id, workers.epoch)]
    numbers = {trainer: TRAINER}
    process = np.full(len(workers), UNKNOWN)
    for row, (pid, start) in enumerate(zip(workers.pid.tolist(), of_epoch.start.tolist(), strict=True)):
        if log := _closest(worker_logs.get(pid, ()), start, is_new=of_epoch.generation[row] == 0):
            process[row] = numbers.setdefault(log, len(numbers))
    logs = list(numbers)

    fetchers = rows_of(logs, FETCHERS)
    fetcher = find_rows((fetchers.process, fetchers.generation), (process, of_epoch.generation))
    workers = workers.replace(
        process=process,
        is_new=of_epoch.generation == 0,
        **{name: take(getattr(fetchers, column), fetcher, np.nan) for name, column in _FETCHER_COLUMNS.items()},
    )

    batches = _fetches(logs, pulls)
    worker = find_rows((process, of_epoch.generation), (batches.process, batches.generation))
    batches = batches.replace(
        epoch=np.where(batches.in_process, batches.generation, take(workers.epoch, worker, UNKNOWN)),
        worker=np.where(batches.in_process, UNKNOWN, take(workers.index, worker, UNKNOWN)),
        blocked=(batches.end - batches.start - batches.cpu - np.fmax(batches.run_queue, 0)).clip(min=0),
    )
    batches = batches.where(batches.epoch >= 0)
    batches.sort_by("start")
    return Makers(logs, workers, batches)


def _fetches(logs: list[ProcessLog], pulls: Columns) -> Columns:
    batches, sends = rows_of(logs, BATCHES), rows_of(logs, SENDS)
    batches = _with_skipped(batches.where(batches.in_process == (batches.process == TRAINER)), pulls)
    send = find_rows(*((rows.process, rows.generation, rows.seq) for rows in (sends, batches)))
    return batches.replace(
        sent=np.fmax(batches.end, take(sends.end, send, np.nan)),
        send=take(sends.end - sends.start, send, 0),
        send_cpu=take(sends.cpu, send, 0),
    )


def _with_skipped(batches: Columns, pulls: Columns) -> Columns:
    """Of very quick in-process batches only some have a row. The others are like the last of those, but for time."""
    if not batches.in_process.any():
        return batches
    rows = np.flatnonzero(batches.in_process)
    pulls = pulls[(pulls.worker == UNKNOWN) & (pulls.outcome == Outcome.BATCH)].sorted_by("epoch")
    row = take(rows, find_rows((batches.generation[rows], batches.seq[rows]), (pulls.epoch, pulls.seq)), -1)
    latest = last_where(row >= 0)
    skipped = np.flatnonzero((row < 0) & (take(pulls.epoch, latest, -1) == pulls.epoch))
    if not len(skipped):
        return batches
    like, its_pull, own = batches[row[latest[skipped]]], latest[skipped], pulls[skipped]
    # A pull that is no longer than the measured one holds a fetch as long as that one's. Any excess is in the fetch.
    usual = like.end - like.start
    available = (own.end - own.start - own.sampler).clip(min=0)
    around = np.minimum((pulls.end - pulls.start - pulls.sampler)[its_pull] - usual, available - usual).clip(min=0)
    took = available - around
    unknown = np.full(len(own), np.nan)
    filled = like.replace(
        seq=own.seq,
        start=own.end - around / 2 - took,
        end=own.end - around / 2,
        collate=np.minimum(like.collate, took),
        cpu=(took - (own.end - own.start - own.cpu).clip(min=0)).clip(min=0),
        run_queue=np.minimum(like.run_queue, 0),
        helper_cpu=np.zeros(len(own)),
        first=unknown,
        slowest=unknown,
        fingerprint=np.zeros_like(like.fingerprint),
    )
    return Columns.join([batches, filled])


def _closest(logs: Iterable[ProcessLog], epoch_start: float, is_new: bool) -> ProcessLog | None:
    """Process ids come round again in a long job."""
    # A StatefulDataLoader's state_dict() starts workers before their epoch.
    fitting = [log for log in logs if (log.origin >= epoch_start) == is_new] or logs
    return min(fitting, key=lambda log: abs(log.origin - epoch_start), default=None)
