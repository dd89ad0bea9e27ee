"""Reads recordings. A file that is cut short or damaged gives every block before the fault."""

from __future__ import annotations

import contextlib
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unstall.errors import UnstallError
from unstall.store import decoding, notes, segments, tables
from unstall.store import format as fmt
from unstall.store.decoding import NANOSECOND, Damage, Rows
from unstall.store.folders import check_is_run
from unstall.store.tables import Table
from unstall.timeline.facts import Fact

F = TypeVar("F", bound=Fact)
CHUNK_BYTES = 1 << 20
_HEADER, _CHECKSUM = fmt.BLOCK_HEADER.size, fmt.CHECKSUM.size
_ROW_SIZES = {fmt.MARKS: fmt.MARK_SIZE} | {kind: table.row_size for kind, table in tables.TABLES.items()}


@dataclass(eq=False)
class ProcessLog:
    """All that one process recorded. Instants are seconds on its host's monotonic clock."""

    name: str
    ended: bool = False
    damage: str | None = None
    size: int = 0  # bytes
    _notes: dict[type, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _rows: dict[int, dict[int, bytearray]] = field(default_factory=dict)  # by kind and thread
    origin_ns: int = 0
    embedded: dict[str, bytearray] = field(default_factory=dict)  # of a summary, by process
    _taken: int = 0  # bytes of the file
    _unfinished: bytes = b""  # those that follow, and are not yet a whole block

    @property
    def origin(self) -> float:
        return self.origin_ns * NANOSECOND

    @property
    def process(self) -> notes.Process:
        return self.notes(notes.Process)[0]

    @property
    def is_worker(self) -> bool:
        return bool(self.notes(notes.Worker))

    def notes(self, kind: type[F]) -> list[F]:
        return self._notes.get(kind, [])

    def last(self, kind: type[F]) -> F | None:
        return next(reversed(self.notes(kind)), None)

    def names(self) -> dict[int, str]:
        return {name.id: name.text for name in self.notes(notes.Name)}

    @property
    def fetches(self) -> int:
        return self.count(tables.BATCHES) + sum(note.count for note in self.notes(notes.EarlierFetches))

    def payload(self, kind: int, thread: int) -> bytearray:
        return self._payloads(kind, thread)[0]

    def last_rows(self, table: Table) -> Iterator[tuple[str, Rows]]:
        """By name. A running total's latest row says all."""
        if self.count(table):
            rows, names = self.rows(table)[::-1], self.names()
            for number, last in zip(*np.unique(rows.name, return_index=True), strict=True):
                yield names.get(number, ""), rows[last : last + 1]

    def threads(self, kind: int) -> list[int]:
        return list(self._rows.get(kind, ()))

    def count(self, table: Table, thread: int | None = None) -> int:
        return sum(map(len, self._payloads(table.kind, thread))) // table.row_size

    def rows(self, table: Table, thread: int | None = None) -> Rows:
        """A table's rows for one thread, or for all of them with a `thread` column."""
        rows = decoding.decode_rows(table, self._payloads(table.kind, thread))
        return rows if thread is not None else rows.replace(thread=_origins([self], table)[1])

    def marks(self, thread: int) -> Rows:
        return decoding.decode_marks(self._rows.get(fmt.MARKS, {}).get(thread, b""), self.origin_ns)

    @property
    def offset(self) -> int:
        """In the file that is being read."""
        return self._taken + len(self._unfinished)

    def begin_file(self, name: str) -> None:
        """The process's next segment."""
        self.name, self._taken, self._unfinished = name, 0, b""

    def feed(self, new: bytes) -> None:
        """Takes the file's next bytes, which may end anywhere."""
        self.size += len(new)
        data = memoryview(self._unfinished + new)
        if not self._taken:
            data = self._after_header(data)
        if self._taken:
            data = self._after_blocks(data)
        self._unfinished = b"" if self.damage else bytes(data)

    def _after_header(self, data: memoryview) -> memoryview:
        if not fmt.MAGIC.startswith(data[: len(fmt.MAGIC)]):
            self.damage = f"{self.name} is not an unstall recording."
        elif len(data) >= fmt.FILE_HEADER.size:
            _, version, self.origin_ns = fmt.FILE_HEADER.unpack_from(data)
            if version > fmt.VERSION:
                raise UnstallError(
                    f"{self.name} has format version {version}, and this unstall reads up to {fmt.VERSION}: "
                    "upgrade unstall."
                )
            self._taken = fmt.FILE_HEADER.size
        return data[self._taken :]

    def _after_blocks(self, data: memoryview) -> memoryview:
        """A long run has a million blocks, so this loop calls no method of ours for one that only adds rows."""
        read_header, crc32, size, start = fmt.BLOCK_HEADER.unpack_from, zlib.crc32, len(data), 0
        try:
            while (body := start + _HEADER) <= size:
                kind, thread, length = read_header(data, start)
                if length > fmt.MAX_PAYLOAD:
                    raise Damage(f"a block claims {length} bytes, past the limit of {fmt.MAX_PAYLOAD}")
                if (end := body + length + _CHECKSUM) > size:
                    break
                if crc32(data[start:end]) != fmt.SOUND_BLOCK:
                    raise Damage("a checksum does not match")
                if length % _ROW_SIZES.get(kind, 1):
                    raise Damage("a block does not hold whole rows")
                try:
                    self._rows[kind][thread] += data[body : body + length]
                except KeyError:
                    self._take(kind, thread, bytes(data[body : body + length]))
                start = end
        except Damage as damage:
            at = self._taken + start
            self.damage = f"{self.name} is damaged at byte {at} ({damage}); only what comes before was read."
        self._taken += start
        return data[start:]

    def _take(self, kind: int, thread: int, payload: bytes) -> None:
        """Notes, the end, or a thread's first rows of a table. A kind that a later release added is passed over."""
        if kind == fmt.END:
            self.ended = True
        elif kind == fmt.EMBEDDED:
            name, _, chunk = payload.partition(b"\0")
            self.embedded.setdefault(name.decode(errors="replace"), bytearray()).extend(chunk)
        elif kind == fmt.NOTES:
            for note in filter(None, [decoding.decode_note(line) for line in payload.splitlines()]):
                self._notes[type(note)].append(note)
        elif kind in _ROW_SIZES and payload:
            if len(self._rows.get(kind, ())) >= fmt.MAX_THREADS:
                raise Damage(f"it has more threads than the limit of {fmt.MAX_THREADS}")
            self._rows.setdefault(kind, {})[thread] = bytearray(payload)

    def _payloads(self, kind: int, thread: int | None) -> list[bytearray]:
        by_thread = self._rows.get(kind, {})
        return list(by_thread.values()) if thread is None else [by_thread.get(thread, bytearray())]


def rows_of(logs: Sequence[ProcessLog], table: Table) -> Rows:
    """The rows of one log after the other, with a `thread` column and a `process` column that indexes `logs`."""
    process, thread = _origins(logs, table)
    payloads = [payload for log in logs for payload in log._payloads(table.kind, None)]
    return decoding.decode_rows(table, payloads).replace(process=process, thread=thread)


def _origins(logs: Sequence[ProcessLog], table: Table) -> tuple[Any, Any]:
    """The process and the thread of each row."""
    streams = [
        (number, thread, len(payload) // table.row_size)
        for number, log in enumerate(logs)
        for thread, payload in log._rows.get(table.kind, {}).items()
    ]
    process, thread, count = np.array(streams, dtype=np.int64).reshape(-1, 3).T
    return np.repeat(process, count), np.repeat(thread, count)


@dataclass
class Recording:
    folder: Path
    logs: list[ProcessLog]
    damage: list[str] = field(default_factory=list)


def files_of(folder: Path, *of_other_hosts: Path) -> dict[Path, int]:
    """With their sizes now. Files are only appended to, so reading that far always gives the same records."""
    paths: dict[str, Path] = {}  # by name, since a file may have been copied from one folder to another
    for each in (folder, *of_other_hosts):
        check_is_run(each)
        paths = {path.name: path for path in each.glob(f"*{fmt.SUFFIX}")} | paths
    return {paths[each.name]: size_of(paths[each.name]) for each in segments.current(paths)}


def read_files(folder: Path, sizes: Mapping[Path, int]) -> Recording:
    logs = read_logs(sizes).values()
    usable = [log for log in logs if log.notes(notes.Process)]
    return Recording(folder, usable, [log.damage for log in logs if log.damage])


def read_logs(
    sizes: Mapping[Path, int], begun: Mapping[str, ProcessLog] | None = None, *, strict: bool = False
) -> dict[str, ProcessLog]:
    """By process, from files in the order of `files_of`. If `strict`, one that cannot be read raises its OSError."""
    logs = dict(begun or {})
    for path, size in sizes.items():
        segment = segments.segment_named(path.name)
        log = logs.setdefault(segment.process, ProcessLog(str(path)))
        damage, log.damage = log.damage, None  # it ends one segment, and the next can still be read
        try:
            _read_file(log, path, size)
        except OSError as error:
            if strict:
                raise
            log.damage = f"{path} cannot be read: {error.strerror}."
        log.damage = damage or log.damage
        if segment.is_summary:
            logs |= {name: parse(bytes(data), str(path)) for name, data in log.embedded.items()}
            log.damage = log.damage or (None if log.ended else f"{path} is cut short, so early totals are missing.")
        elif segment.number and not log.notes(notes.Process) and log.offset:
            log.damage = log.damage or f"{path} was left out, since the segments or summary before it are missing."
    return dict(sorted(logs.items()))


def read_run(folder: Path, *of_other_hosts: Path) -> Recording:
    return read_files(folder, files_of(folder, *of_other_hosts))


def size_of(path: Path) -> int:
    with contextlib.suppress(OSError):  # reading it will say why
        return path.stat().st_size
    return 0


def _read_file(log: ProcessLog, path: Path, size: int) -> None:
    log.begin_file(str(path))
    if not stat.S_ISREG(path.stat().st_mode):
        log.damage = f"{path} is not an unstall recording."
    elif size > fmt.MAX_FILE:
        log.damage = f"{path} is larger than the limit of {fmt.MAX_FILE:,} bytes."
    else:
        before = log.size
        with path.open("rb") as file:
            while not log.damage and (new := file.read(min(CHUNK_BYTES, size - log.offset))):
                log.feed(new)
        if not log.damage and log.offset < size:
            log.damage = f"{path} was cut short while it was being read: try again."
        log.size = before + size


def parse(data: bytes, name: str) -> ProcessLog:
    log = ProcessLog(name)
    log.feed(data)
    return log
