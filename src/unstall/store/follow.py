"""Follows a run as it is written: each byte is read once, and only the latest stretch is kept."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store import notes, segments, tables
from unstall.store.reader import ProcessLog, Recording, read_logs, size_of
from unstall.store.segments import Segment
from unstall.timeline.table import Array

CHUNK_BYTES = 8 << 20
# Rows that later ones refer to, or that have no time, are kept by number.
_KEPT_ROWS = 20_000
_REFERRED_TO = (tables.EPOCHS.kind,)


@dataclass(eq=False)
class FollowedLog(ProcessLog):
    newest: float = -math.inf  # the last instant at which it began or ended something
    forgotten: Counter[int] = field(default_factory=Counter)  # rows, by table
    segment: int = -1  # the number of the one that is being read

    def read_chunk(self, files: list[tuple[int, str]]) -> int:
        """The number of new bytes. `files` are the process's segments; all but the last are complete."""
        for number, path in files:
            if number > self.segment:
                self.segment = number
                self.begin_file(path)
            if number < self.segment:
                continue
            if self.ended or self.damage or not os.path.isfile(path):  # opening a pipe would block
                break
            try:
                with open(path, "rb") as file:
                    file.seek(self.offset)
                    new = file.read(CHUNK_BYTES)
            except OSError:
                break  # a network file system may answer next time
            if new:
                self.feed(new)
                return len(new)
        return 0

    def feed(self, new: bytes) -> None:
        super().feed(new)
        times = [self.rows(tables.MARKED_STEPS).time, *(self.marks(each).time for each in self.threads(fmt.MARKS))]
        self.newest = max(float(each.max(initial=self.newest)) for each in times)

    def forget_before(self, instant: float) -> None:
        for kind, by_thread in self._rows.items():
            for thread, data in by_thread.items():
                count, old = self._count_old(kind, thread, instant)
                del data[: len(data) // max(1, count) * old]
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


class Follower:
    """With `only`, the name of one training process's first file, it reads just that and its workers'."""

    def __init__(self, folder: Path, window_s: float, only: str | None = None) -> None:
        self.folder, self.window_s, self._only = folder, window_s, only
        self.bytes_read = 0
        self._logs: dict[str, FollowedLog] = {}
        self._gone: set[str] = set()  # workers that ended before the window
        self._newest: dict[str, float] = {}  # by host, since each has its own clock
        self._files: dict[str, list[tuple[int, str]]] = {}  # by process
        self._read_up_to: dict[str, int] = {}  # by host: segments with a lower number have been read to their end
        self._summarised: dict[str, bytearray] = {}  # by process, until it is read

    def poll(self) -> Recording:
        """The window's records. The logs in it are this follower's own, and change at the next call."""
        try:
            files = segments.current(os.listdir(self.folder))
        except OSError as error:
            raise UnstallError(f"Cannot read {self.folder} any more: {error.strerror}.") from None
        self._take_in(files)
        names = sorted({*self._files, *self._summarised})
        if self._only is not None:
            names = self._of_one_rank(segments.segment_named(self._only).process, names)
        for name in names:
            if name not in self._gone:
                self._catch_up(name)
        for log in self._logs.values():
            self._forget_what_is_old(log)
        self._drop_old_workers()
        logs = list(self._logs.values())
        usable: list[ProcessLog] = [log for log in logs if log.notes(notes.Process)]
        return Recording(self.folder, usable, [log.damage for log in logs if log.damage])

    def has_forgotten(self, kind: int) -> bool:
        return any(log.forgotten[kind] for log in self._logs.values())

    def _take_in(self, files: list[Segment]) -> None:
        self._files = defaultdict(list)
        for each in files:
            if not each.is_summary:
                self._files[each.process].append((each.number, str(self.folder / each.name)))
            elif each.number >= self._read_up_to.get(each.host, 0):
                self._start_again_from(each)
        for each in files:
            up_to = each.number + 1 if each.is_summary else each.number - 1  # the one before the newest may still grow
            self._read_up_to[each.host] = max(self._read_up_to.get(each.host, 0), up_to)

    def _start_again_from(self, summary: Segment) -> None:
        """It replaces segments that were not read in time."""
        path, prefix = self.folder / summary.name, f"{summary.host}-"
        self._logs = {name: log for name, log in self._logs.items() if not name.startswith(prefix)}
        self._summarised = {name: data for name, data in self._summarised.items() if not name.startswith(prefix)}
        self._summarised |= read_logs({path: size_of(path)})[summary.process].embedded

    def _of_one_rank(self, own: str, names: list[str]) -> list[str]:
        host = own.partition("-")[0]
        prefixes = {f"{host}-{pid}" for pid in self._catch_up(own).rows(tables.EPOCH_WORKERS).pid.tolist()}
        return [name for name in names if name.rpartition("-")[0] in prefixes]

    def _catch_up(self, name: str) -> FollowedLog:
        log = self._logs.setdefault(name, FollowedLog(name))
        if name in self._summarised:
            log.feed(bytes(self._summarised.pop(name)))
        files, count = self._files.get(name, []), 1
        while count:
            count = log.read_chunk(files)
            self.bytes_read += count
            if log.notes(notes.Process):
                host = log.process.host
                self._newest[host] = max(log.newest, self._newest.get(host, -math.inf))
            if not files or (count < CHUNK_BYTES and log.segment == files[-1][0]):
                break  # a busy writer must not keep us here
            self._forget_what_is_old(log)
        return log

    def _forget_what_is_old(self, log: FollowedLog) -> None:
        if self._is_older_than_the_window(log):
            log.forget_before(self._newest[log.process.host] - self.window_s)

    def _is_older_than_the_window(self, log: FollowedLog) -> bool:
        return bool(log.notes(notes.Process)) and log.origin < self._newest[log.process.host] - self.window_s

    def _drop_old_workers(self) -> None:
        """Those that have exited, unless their epoch reaches into the window."""
        exited = {name: log for name, log in self._logs.items() if log.ended and log.is_worker}
        old = {name: log for name, log in exited.items() if self._is_older_than_the_window(log)}
        needed: set[tuple[str, int]] = set()
        for log in self._logs.values() if old else ():
            if log.threads(tables.EPOCH_WORKERS.kind) and log.notes(notes.Process):
                workers = log.rows(tables.EPOCH_WORKERS)
                pids = workers.pid[np.isin(workers.epoch, log.rows(tables.NEXT_CALLS).epoch)]
                needed.update((log.process.host, pid) for pid in pids.tolist())
        for name, log in old.items():
            if (log.process.host, log.process.pid) not in needed:
                self._gone.add(name)
                del self._logs[name]


def _leading_before(times: Array, instant: float) -> int:
    return int(np.searchsorted(np.maximum.accumulate(times), instant))
