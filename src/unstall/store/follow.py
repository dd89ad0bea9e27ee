"""Follows a run as it is written: each byte is read once, and only the latest stretch is kept."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.columns import Array
from unstall.store.reader import ProcessLog, Recording, parse

CHUNK_BYTES = 8 << 20
# Rows that later ones refer to, or that have no time, are kept by number.
_KEPT_ROWS = 20_000
_REFERRED_TO = (tables.EPOCHS.kind,)


@dataclass(eq=False)
class FollowedLog(ProcessLog):
    newest: float = -math.inf  # the last instant at which it began or ended something
    forgotten: Counter[int] = field(default_factory=Counter)  # rows, by table
    _header: bytes = b""
    _unfinished: bytes = b""

    def read_chunk(self) -> bool:
        """Whether there was anything new."""
        if self.ended or self.damage or not os.path.isfile(self.name):  # opening a pipe would block
            return False
        try:
            with open(self.name, "rb") as file:
                file.seek(self.size)
                new = file.read(CHUNK_BYTES)
        except OSError:
            return False  # a network file system may answer next time
        self.size += len(new)
        data = self._unfinished + new
        if not self._header and len(data) >= fmt.FILE_HEADER.size:
            self._header, data = data[: fmt.FILE_HEADER.size], data[fmt.FILE_HEADER.size :]
        whole = _whole_blocks(data) if self._header else 0
        self._unfinished = data[whole:]
        if self._header and new:
            self._absorb(parse(self._header + data[:whole], self.name))
        return bool(new)

    def forget_before(self, instant: float) -> None:
        for kind, by_thread in self._payloads.items():
            for thread in by_thread:
                data, (count, old) = self._bytes(kind, thread), self._count_old(kind, thread, instant)
                by_thread[thread] = [memoryview(data[len(data) // max(1, count) * old :])]
                self.forgotten[kind] += old

    def _count_old(self, kind: int, thread: int, instant: float) -> tuple[int, int]:
        """The number of rows, and of leading ones to drop."""
        if kind == fmt.MARKS:
            times = self.marks(thread).time
            return len(times), max(0, _leading_before(times, instant) - 1)  # the last old mark is still in force
        table = tables.TABLES[kind]
        rows = self.rows(table, thread)
        instants = [name for name, code in table.columns.items() if code == tables.INSTANT]
        if not instants or kind in _REFERRED_TO:
            return len(rows), max(0, len(rows) - _KEPT_ROWS)
        old = _leading_before(getattr(rows, instants[-1]), instant)
        return len(rows), min(old, len(rows) - 1) if table is tables.BATCHES else old  # it tells how a stream ended

    def _absorb(self, piece: ProcessLog) -> None:
        self.origin, self.ended = piece.origin, piece.ended
        if piece.damage:
            self.damage = f"{self.name} is damaged or is no recording; only what comes before the fault was read."
        for kind, found in piece._notes.items():
            self._notes[kind] += found
        for number, by_thread in piece._payloads.items():
            for thread, payloads in by_thread.items():
                self._payloads[number].setdefault(thread, []).extend(payloads)
        times = [piece.rows(tables.MARKED_STEPS).time, *(piece.marks(each).time for each in piece.threads(fmt.MARKS))]
        self.newest = max(float(each.max(initial=self.newest)) for each in times)


class Follower:
    """With `only`, the name of one trainer's file, it reads just that and its workers'."""

    def __init__(self, folder: Path, window_s: float, only: str | None = None) -> None:
        self.folder, self.window_s, self._only = folder, window_s, only
        self.bytes_read = 0
        self._logs: dict[str, FollowedLog] = {}
        self._gone: set[str] = set()  # workers that ended before the window
        self._newest: dict[str, float] = {}  # by host, since each has its own clock

    def poll(self) -> Recording:
        """The window's records. The logs in it are this follower's own, and change at the next call."""
        try:
            names = sorted(name for name in os.listdir(self.folder) if name.endswith(fmt.SUFFIX))
        except OSError as error:
            raise UnstallError(f"Cannot read {self.folder} any more: {error.strerror}.") from None
        if self._only is not None:
            names = self._of_one_trainer(self._only, names)
        for name in names:
            if name not in self._gone:
                self._catch_up(name)
        for log in self._logs.values():
            self._forget_what_is_old(log)
        self._drop_old_workers()
        logs = list(self._logs.values())
        usable: list[ProcessLog] = [log for log in logs if log.notes(notes.Process)]
        return Recording(self.folder, usable, [log.damage for log in logs if log.damage])

    def _of_one_trainer(self, own: str, names: list[str]) -> list[str]:
        host = own.partition("-")[0]
        prefixes = {f"{host}-{pid}" for pid in self._catch_up(own).rows(tables.EPOCH_WORKERS).pid.tolist()}
        return [name for name in names if name.rpartition("-")[0] in prefixes]

    def _catch_up(self, name: str) -> FollowedLog:
        log = self._logs.setdefault(name, FollowedLog(str(self.folder / name)))
        start = before = log.size
        while log.read_chunk():
            if log.notes(notes.Process):
                host = log.process.host
                self._newest[host] = max(log.newest, self._newest.get(host, -math.inf))
            if log.size - before < CHUNK_BYTES:
                break  # a busy writer must not keep us here
            self._forget_what_is_old(log)
            before = log.size
        self.bytes_read += log.size - start
        return log

    def _forget_what_is_old(self, log: FollowedLog) -> None:
        if self._is_older_than_the_window(log):
            log.forget_before(self._newest[log.process.host] - self.window_s)

    def _is_older_than_the_window(self, log: FollowedLog) -> bool:
        return bool(log.notes(notes.Process)) and log.origin < self._newest[log.process.host] - self.window_s

    def _drop_old_workers(self) -> None:
        """Those that have exited, unless their epoch reaches into the window."""
        exited = {name: log for name, log in self._logs.items() if log.ended and log.notes(notes.Worker)}
        old = {name: log for name, log in exited.items() if self._is_older_than_the_window(log)}
        needed: set[tuple[str, int]] = set()
        for log in self._logs.values() if old else ():
            if log.threads(tables.EPOCH_WORKERS.kind) and log.notes(notes.Process):
                workers = log.rows(tables.EPOCH_WORKERS)
                pids = workers.pid[np.isin(workers.epoch, log.rows(tables.PULLS).epoch)]
                needed.update((log.process.host, pid) for pid in pids.tolist())
        for name, log in old.items():
            if (log.process.host, log.process.pid) not in needed:
                self._gone.add(name)
                del self._logs[name]


def _whole_blocks(data: bytes) -> int:
    """The length of the leading blocks that have been written to their end."""
    offset = 0
    while offset + fmt.BLOCK_HEADER.size <= len(data):
        length: int = fmt.BLOCK_HEADER.unpack_from(data, offset)[-1]
        if length > fmt.MAX_PAYLOAD:
            return len(data)  # for the reader to call damaged
        end = offset + fmt.BLOCK_HEADER.size + length + fmt.CHECKSUM.size
        if end > len(data):
            break
        offset = end
    return offset


def _leading_before(times: Array, instant: float) -> int:
    return int(np.searchsorted(np.maximum.accumulate(times), instant))
