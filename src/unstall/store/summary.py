"""What a host's summary keeps of its oldest segments: what later records need, and running totals."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.decoding import NANOSECOND, row_type
from unstall.store.reader import ProcessLog
from unstall.store.tables import Table
from unstall.timeline import facts
from unstall.timeline.table import Array

_LAST_ROWS = 64  # of any table, such as the batches that a worker has fetched ahead
_LAST_THREADS = 8  # a job may start one for each step
_LAST_NOTES = 64
_PROBED_STEPS = 100
_CHUNK_BYTES = 1 << 20

_LAYER_TABLES = (tables.LAYER_CALLS, tables.LAYER_STEPS, tables.LAYER_PROBES)
# By the column that says whether a row is in the part of the loop that is kept.
_LOOP_TABLES = {tables.STEPS: "time", tables.MARKED_STEPS: "time", tables.NEXT_CALLS: "end"}
_WITH_STACKS: tuple[type, ...] = (facts.LoaderSettings, notes.Crash, notes.Standing, notes.AnomalyDetection)
# These are written again whenever something changes.
_REPEATED = (notes.Standing, notes.Affinity, facts.Environment, facts.ReadsFrom, notes.Recompile, facts.Problem)


def summary_of(log: ProcessLog, later: ProcessLog, thread: int | None, since: float) -> bytes:
    """A first segment that `later` can follow. Of the training `thread`, it keeps the loop `since` an instant."""
    threads = {0, thread, *log.threads(tables.USAGE.kind)[-1:]}
    epochs = _epochs_needed(log, later, since)
    blocks, stacks, fetches = [], {0}, log.fetches
    for table in tables.TABLES.values():
        latest = log.threads(table.kind)[-_LAST_THREADS:]
        for own in log.threads(table.kind):
            if own in threads or own in latest or table is tables.EPOCHS:
                rows = np.frombuffer(log.payload(table.kind, own), row_type(table))
                rows = rows[_rows_kept(table, rows, epochs, since if own == thread else None)]
                blocks += _blocks(table.kind, own, rows)
                fetches -= len(rows) if table is tables.BATCHES else 0
                stacks.update(rows["stack"].tolist() if "stack" in table.columns else ())
        stacks.update(later.rows(table).stack.tolist() if "stack" in table.columns else ())
    if thread is not None:
        first = max(0, int(np.searchsorted(np.maximum.accumulate(log.marks(thread).time), since)) - 1)
        blocks += _blocks(fmt.MARKS, thread, np.frombuffer(log.payload(fmt.MARKS, thread), "<u8")[first:])
    kept = [*_notes_kept(log, later, stacks, since), notes.EarlierFetches(fetches)]
    return _file(log.origin_ns, kept, blocks, log.ended)


def _rows_kept(table: Table, rows: Array, epochs: Array, since: float | None) -> Array | slice:
    if table is tables.EPOCHS or table is tables.EPOCH_WORKERS:
        return np.isin(rows["id" if table is tables.EPOCHS else "epoch"], epochs)
    if table is tables.SPAN_TOTALS or table is tables.COUNTS:  # the latest row of a name says all
        return np.sort(len(rows) - 1 - np.unique(rows["name"][::-1], return_index=True)[1])
    if table in _LAYER_TABLES:
        return np.isin(rows["step"], np.unique(rows["step"])[:_PROBED_STEPS])
    if since is not None and table in _LOOP_TABLES:
        return np.asarray(rows[_LOOP_TABLES[table]] * NANOSECOND >= since)
    if table is tables.BATCHES:  # only an epoch's first have a fingerprint, by which duplicate data is found
        return np.union1d(np.flatnonzero(rows["fingerprint"])[-_LAST_ROWS:], np.arange(len(rows))[-_LAST_ROWS:])
    return slice(-_LAST_ROWS, None)


def _epochs_needed(log: ProcessLog, later: ProcessLog, since: float) -> Array:
    """Those that are still read, and the latest of each loader, which may be read again."""
    epochs, calls = log.rows(tables.EPOCHS), log.rows(tables.NEXT_CALLS)
    latest = dict(zip(epochs.loader.tolist(), epochs.id.tolist(), strict=True))
    still_read = np.append(calls.epoch[calls.end >= since], later.rows(tables.NEXT_CALLS).epoch)
    return np.concatenate([list(latest.values()), epochs.id[epochs.end >= since], still_read])


def _notes_kept(log: ProcessLog, later: ProcessLog, stacks: set[int], since: float) -> list[facts.Fact]:
    kept: dict[type, list[Any]] = {kind: log.notes(kind) for kind in notes.KINDS.values()}
    kept |= {kind: kept[kind][-_LAST_NOTES:] for kind in _REPEATED}
    kept[notes.EarlierFetches], kept[notes.EarlierLoop] = [], kept[notes.EarlierLoop][-1:]
    kept[notes.SlowSample] = kept[notes.SlowSample][-_LAST_NOTES:]
    kept[notes.Recompile] = [each for each in kept[notes.Recompile] if each.time * NANOSECOND >= since]
    kept[facts.LoaderSettings] = list({each.id: each for each in kept[facts.LoaderSettings]}.values())
    kept[notes.Gap] = [*_one_gap(kept[notes.Gap][:-_LAST_NOTES]), *kept[notes.Gap][-_LAST_NOTES:]]
    pids = {*log.rows(tables.PROCESSES).pid[-_LAST_ROWS:].tolist(), *later.rows(tables.PROCESSES).pid.tolist()}
    kept[notes.Command] = list({each.pid: each for each in kept[notes.Command] if each.pid in pids}.values())
    for kind in _WITH_STACKS:
        for note in kept[kind] + later.notes(kind):
            stacks.update([note.stack, *getattr(note, "other_threads", ())])
    stacks.update(each.id for each in kept[notes.Stack][-notes.STACKS_REMEMBERED :])
    kept[notes.Stack] = [each for each in kept[notes.Stack] if each.id in stacks]
    frames = {frame for each in (*kept[notes.Stack], *later.notes(notes.Stack)) for frame in each.frames}
    kept[notes.Frame] = [each for each in kept[notes.Frame] if each.id in frames]
    if log.damage:
        kept[facts.Problem] = [*kept[facts.Problem], facts.Problem("compaction", log.damage)]
    return [note for own in kept.values() for note in own]


def _one_gap(gaps: Sequence[notes.Gap]) -> list[notes.Gap]:
    return [notes.Gap(gaps[0].start, gaps[0].end, sum(gap.records for gap in gaps))] if gaps else []


def ended_workers(logs: Sequence[ProcessLog]) -> bytes:
    """One worker that stands for them all. It has only their spans, counts and problems."""
    spans: defaultdict[str, Array] = defaultdict(lambda: np.zeros(3))
    counts: Counter[str] = Counter()
    for log in logs:
        for name, row in log.last_rows(tables.SPAN_TOTALS):
            spans[name] += np.concatenate([row.calls, row.total / NANOSECOND, row.own / NANOSECOND])
        for name, row in log.last_rows(tables.COUNTS):
            counts[name] += row.total[0]
    numbers = {name: number for number, name in enumerate({**spans, **counts})}
    span_rows = [(0, numbers[name], *sums) for name, sums in spans.items()]
    count_rows = [(0, numbers[name], total) for name, total in counts.items()]
    blocks = [
        block
        for table, rows in ((tables.SPAN_TOTALS, span_rows), (tables.COUNTS, count_rows))
        for block in _blocks(table.kind, 0, np.array(rows, row_type(table)))
    ]
    kept = [
        notes.Process(logs[0].process.host, 0, 0, logs[0].process.unix_time),
        notes.Worker(),
        *(notes.Name(number, name) for name, number in numbers.items()),
        *list(dict.fromkeys(note for log in logs for note in log.notes(facts.Problem)))[:_LAST_NOTES],
        *_one_gap([gap for log in logs for gap in log.notes(notes.Gap)]),
    ]
    return _file(logs[0].origin_ns, kept, blocks, ended=True)


def note_blocks(kept: Iterable[facts.Fact]) -> bytes:
    return b"".join(fmt.block(fmt.NOTES, 0, notes.encode(note)) for note in kept)


def _file(origin: int, kept: Iterable[facts.Fact], blocks: Iterable[bytes], ended: bool) -> bytes:
    return b"".join([fmt.file_header(origin), note_blocks(kept), *blocks, fmt.block(fmt.END, 0, b"") * ended])


def _blocks(kind: int, thread: int, rows: Array) -> list[bytes]:
    parts = np.array_split(rows, math.ceil(rows.nbytes / _CHUNK_BYTES)) if len(rows) else []
    return [fmt.block(kind, thread, part.tobytes()) for part in parts]


def write_summary(path: Path, by_process: Mapping[str, bytes]) -> None:
    """It appears whole or not at all, also if the host loses power."""
    draft = path.with_suffix(f".{os.getpid()}{fmt.DRAFT}")
    with draft.open("wb") as file:
        file.write(fmt.file_header(0, fmt.VERSION))
        for process, data in by_process.items():
            for start in range(0, len(data), _CHUNK_BYTES):
                file.write(fmt.block(fmt.EMBEDDED, 0, process.encode() + b"\0" + data[start : start + _CHUNK_BYTES]))
        file.write(fmt.block(fmt.END, 0, b""))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
