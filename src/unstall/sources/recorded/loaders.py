"""Joins what workers recorded to the epochs and calls of the process that they worked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unstall.sources.recorded.numbering import Numbering, numbered
from unstall.store import notes, tables
from unstall.store.decoding import Rows
from unstall.store.reader import ProcessLog, rows_of
from unstall.timeline.arrays import last_where, ratio, sum_by, take
from unstall.timeline.codes import UNKNOWN, Outcome
from unstall.timeline.facts import LoaderSettings
from unstall.timeline.joins import find, find_rows, joint_key
from unstall.timeline.loading import Batches, IterCalls, LoaderTimeline, NextCalls, Tags, TeardownCalls, Workers
from unstall.timeline.model import MAIN
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Array

_SET_UP_COLUMNS = {"opening": "start", "ready": "end", "cpu": "cpu", "run_queue": "run_queue"}


def workers_of(log: ProcessLog, of_host: Sequence[ProcessLog]) -> tuple[list[ProcessLog], Rows]:
    """The process's log followed by its workers', and a row for each worker in each epoch, which indexes them."""
    by_pid = defaultdict(list)
    for each in of_host:
        if each.is_worker:
            by_pid[each.process.pid].append(each)
    epochs, workers = log.rows(tables.EPOCHS), log.rows(tables.EPOCH_WORKERS)
    workers = workers[find(epochs.id, workers.epoch) >= 0]
    of_epoch = epochs[find(epochs.id, workers.epoch)]
    numbers, process, is_new = {log: MAIN}, np.full(len(workers), UNKNOWN), of_epoch.generation == 0
    for row, (pid, start) in enumerate(zip(workers.pid.tolist(), of_epoch.start.tolist(), strict=True)):
        if found := _closest(by_pid[pid], start, is_new[row]):
            process[row] = numbers.setdefault(found, len(numbers))
    logs = list(numbers)
    set_up = rows_of(logs, tables.FETCHERS)
    row_of = find_rows((set_up.process, set_up.generation), (process, of_epoch.generation))
    times = {name: take(getattr(set_up, column), row_of, np.nan) for name, column in _SET_UP_COLUMNS.items()}
    return logs, workers.replace(process=process, generation=of_epoch.generation, is_new=is_new, **times)


def _closest(logs: list[ProcessLog], epoch_start: float, is_new: bool) -> ProcessLog | None:
    """Process ids come round again in a long job."""
    # A StatefulDataLoader's state_dict() starts workers before their epoch.
    fitting = [log for log in logs if (log.origin >= epoch_start) == is_new] or logs
    return min(fitting, key=lambda log: abs(log.origin - epoch_start), default=None)


def loaders_of(
    logs: list[ProcessLog], workers: Rows, stacks: Sequence[Stack], stack_numbers: Numbering
) -> list[LoaderTimeline]:
    all_rows = [logs[MAIN].rows(table) for table in (tables.EPOCHS, tables.NEXT_CALLS, tables.TEARDOWNS)]
    epochs, calls, teardowns = (rows.sorted_by(rows.start) for rows in all_rows)
    epochs = epochs.replace(stack=stack_numbers(epochs.stack))
    batches = _with_programs(_batches(logs, workers, calls), rows_of(logs, tables.PROGRAMS))
    padding = rows_of(logs, tables.PADDING)
    batches = batches.replace(needed=take(padding.needed, _rows_in(padding, batches), UNKNOWN))
    tags, tag_names = _tags(logs, batches)

    def loader(settings: LoaderSettings, epochs: Rows) -> LoaderTimeline:
        def own(rows: Rows) -> Rows:
            epoch = find(epochs.id, rows.epoch)
            return rows.replace(epoch=epoch)[epoch >= 0]

        own_calls, own_batches = own(calls), own(batches)
        batch = find_rows(*((rows.epoch, rows.worker, rows.seq) for rows in (own_batches, own_calls)))
        tagged = find(own_batches.row, tags.batch) if len(tags) else tags.batch
        return LoaderTimeline(
            settings,
            epochs.typed(IterCalls),
            own_calls.replace(batch=np.where(own_calls.outcome == Outcome.END, -1, batch)).typed(NextCalls),
            stacks[int(stack_numbers(np.array([settings.stack]))[0])],
            own(teardowns).typed(TeardownCalls),
            own(workers).typed(Workers),
            own_batches.typed(Batches),
            tags.replace(batch=tagged)[tagged >= 0],
            tag_names,
            _slow_files(logs, own_batches),
        )

    latest = {each.id: each for each in logs[MAIN].notes(LoaderSettings)}
    return [loader(each, own) for each in latest.values() if len(own := epochs[epochs.loader == each.id])]


def _batches(logs: list[ProcessLog], workers: Rows, calls: Rows) -> Rows:
    batches, sends = rows_of(logs, tables.BATCHES), rows_of(logs, tables.SENDS)
    batches = _with_skipped(batches[batches.in_process == (batches.process == MAIN)], calls)
    batches = batches.sorted_by(batches.start)
    send = find_rows(*((rows.process, rows.generation, rows.seq) for rows in (sends, batches)))
    worker = find_rows(*((rows.process, rows.generation) for rows in (workers, batches)))
    return batches.replace(
        row=np.arange(len(batches)),
        epoch=np.where(batches.in_process, batches.generation, take(workers.epoch, worker, UNKNOWN)),
        worker=np.where(batches.in_process, UNKNOWN, take(workers.index, worker, UNKNOWN)),
        blocked=(batches.end - batches.start - batches.cpu - np.fmax(batches.run_queue, 0)).clip(min=0),
        sent=np.fmax(batches.end, take(sends.end, send, np.nan)),
        send=take(sends.end - sends.start, send, 0),
        send_cpu=take(sends.cpu, send, 0),
    )


def _rows_in(table: Rows, rows: Rows) -> Array:
    """For each of these rows, the one of `table` that is about the same fetch."""
    return find_rows(*((each.process, each.in_process, each.generation, each.seq) for each in (table, rows)))


def _with_programs(batches: Rows, programs: Rows) -> Rows:
    """A program's CPU time is told when it ends, and it may have served many fetches, so it is spread over an epoch."""
    if not len(programs):
        return batches.replace(program_cpu=np.zeros(len(batches)))
    epochs, epoch = np.unique(joint_key(batches.process, batches.epoch), return_inverse=True)
    blocked, used = np.nan_to_num(batches.blocked), sum_by(_rows_in(batches, programs), programs.cpu, len(batches))
    program_cpu = blocked * ratio(sum_by(epoch, used, len(epochs)), sum_by(epoch, blocked, len(epochs)))[epoch]
    waited = np.minimum(program_cpu, blocked)
    return batches.replace(program_cpu=program_cpu, cpu=batches.cpu + waited, blocked=batches.blocked - waited)


def _with_skipped(batches: Rows, calls: Rows) -> Rows:
    """Of very quick in-process batches only some have a row. The others are like the last of those, but for time."""
    if not batches.in_process.any():
        return batches
    rows = np.flatnonzero(batches.in_process)
    calls = calls[(calls.worker == UNKNOWN) & (calls.outcome == Outcome.BATCH)]
    calls = calls.sorted_by(calls.epoch)
    row = take(rows, find_rows((batches.generation[rows], batches.seq[rows]), (calls.epoch, calls.seq)), -1)
    latest = last_where(row >= 0)
    skipped = np.flatnonzero((row < 0) & (take(calls.epoch, latest, -1) == calls.epoch))
    like, its_call, own = batches[row[latest[skipped]]], latest[skipped], calls[skipped]
    # A call that is no longer than the measured one holds a fetch as long as that one's. Any excess is in the fetch.
    usual = like.end - like.start
    available = (own.end - own.start - own.sampler).clip(min=0)
    around = np.minimum((calls.end - calls.start - calls.sampler)[its_call] - usual, available - usual).clip(min=0)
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
    return Rows.join([batches, filled])


def _slow_files(logs: list[ProcessLog], batches: Rows) -> dict[int, str]:
    noted = [(process, each) for process, log in enumerate(logs) for each in log.notes(notes.SlowSample)]
    if not noted:
        return {}
    keys = np.array([(process, each.in_process, each.generation, each.seq) for process, each in noted]).T
    rows = find_rows((batches.process, batches.in_process, batches.generation, batches.seq), list(keys))
    indices = take(batches.slowest_index, rows, UNKNOWN).tolist()
    return {index: each.name for index, (_, each) in zip(indices, noted, strict=True) if index != UNKNOWN}


def _tags(logs: list[ProcessLog], batches: Rows) -> tuple[Tags, list[str]]:
    """A tag is given while its batch is fetched, or after the loop has taken it."""
    during, after = rows_of(logs, tables.TAGS), rows_of(logs[: MAIN + 1], tables.NEXT_TAGS)
    if not len(during) and not len(after):
        return Tags.of(), []
    names, name_numbers = numbered([log.names() for log in logs], "")
    fetched = _rows_in(batches, during)
    taken = find_rows(*((rows.epoch, rows.worker, rows.seq) for rows in (batches, after)))
    parts = (
        Tags(batch, name_numbers(rows.name, rows.process), rows.count)
        for rows, batch in ((during, fetched), (after, taken))
    )
    return Tags.join(parts), names
