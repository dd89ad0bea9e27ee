"""Reads recordings. A file that is cut short or damaged gives every block before the fault."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unstall.errors import UnstallError
from unstall.store import decoding, notes, tables
from unstall.store import format as fmt
from unstall.store.blocks import CHUNK_BYTES, Blocks, Chunk, Damage, LeftOnDisk, Piece, joined
from unstall.store.columns import Columns, constant
from unstall.store.folders import check_is_run
from unstall.store.tables import Table
from unstall.timeline import facts

N = TypeVar("N", bound=facts.Fact)
NANOSECOND = decoding.NANOSECOND
row_type = decoding.row_type
# Of a larger run, what grows with each step is left on disk until it is asked for.
LARGEST_HELD_BYTES = 64 << 20
_BULKY = frozenset(
    {fmt.MARKS, *(table.kind for table in (tables.NEXT_CALLS, tables.BATCHES, tables.SENDS, tables.SAMPLES))}
    | {table.kind for table in (tables.DEVICE_PROGRESS, tables.SYNCS, tables.TRANSFERS)}
)


@dataclass(eq=False)
class ProcessLog:
    """All that one process recorded. Instants are seconds on its host's monotonic clock."""

    name: str
    origin: float = 0.0
    ended: bool = False
    damage: str | None = None
    size: int = 0  # bytes
    is_on_disk: bool = False  # its bulky tables are read from the file `name` each time
    _notes: dict[type, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _pieces: dict[int, dict[int, list[Piece]]] = field(default_factory=dict)  # by kind and thread
    _origin_ns: int = 0
    _taken: int = 0  # bytes of the file
    _unfinished: bytes = b""  # those that follow, and are not yet a whole block

    @property
    def process(self) -> notes.Process:
        return self.notes(notes.Process)[0]

    @property
    def is_worker(self) -> bool:
        return bool(self.notes(notes.Worker))

    @property
    def last_word(self) -> float:
        """When it was last known to be alive: it gives an account of itself at every write, also in a hang."""
        return float(self.rows(tables.USAGE).time.max(initial=self.origin))

    def notes(self, kind: type[N]) -> list[N]:
        return self._notes.get(kind, [])

    def last(self, kind: type[N]) -> N | None:
        return next(reversed(self.notes(kind)), None)

    def names(self) -> dict[int, str]:
        return {name.id: name.text for name in self.notes(notes.Name)}

    def threads(self, kind: int) -> list[int]:
        return list(self._pieces.get(kind, ()))

    def rows(self, table: Table, thread: int | None = None) -> Columns:
        """A table's rows for one thread, or for all of them with a `thread` column."""
        rows = decoding.decode_rows(table, self._pieces_of(table.kind, thread))
        if thread is not None:
            return rows
        threads = self.threads(table.kind)
        if len(threads) < 2:
            return rows.replace(thread=constant(sum(threads), len(rows)))
        return rows.replace(thread=np.repeat(threads, [_count(table, self._pieces_of(table.kind, n)) for n in threads]))

    def marks(self, thread: int) -> Columns:
        return decoding.decode_marks(self._pieces_of(fmt.MARKS, thread), self._origin_ns)

    def feed(self, new: bytes | memoryview) -> None:
        """Takes the file's next bytes, which may end anywhere."""
        self.size += len(new)
        data = bytearray().join([self._unfinished, new])
        if not self._taken:
            data = self._after_header(data)
        if self._taken:
            data = data[self._take_blocks(Blocks(data)) :]
        self._unfinished = b"" if self.damage else bytes(data)

    def _after_header(self, data: bytearray) -> bytearray:
        if not fmt.MAGIC.startswith(data[: len(fmt.MAGIC)]):
            self.damage = f"{self.name} is not an unstall recording."
        elif len(data) >= fmt.FILE_HEADER.size:
            _, version, origin = fmt.FILE_HEADER.unpack_from(data)
            if version > fmt.VERSION:
                raise UnstallError(
                    f"{self.name} has format version {version}, and this unstall reads up to {fmt.VERSION}: "
                    "upgrade unstall."
                )
            self._origin_ns, self.origin, self._taken = origin, origin * NANOSECOND, fmt.FILE_HEADER.size
        return data[self._taken :]

    def _take_blocks(self, blocks: Blocks) -> int:
        for block, kind, thread, payload in blocks.landmarks():
            try:
                if payload is None:
                    self._admit(kind, thread)
                else:
                    self._take(kind, payload)
            except Damage as damage:
                blocks.end_before(block, str(damage))
                break
        chunk = Chunk(self.name, self._taken, blocks.length)
        for kind, thread, spans in blocks.rows():
            is_left = self.is_on_disk and kind in _BULKY
            piece = (
                LeftOnDisk(chunk, spans, int((spans[1] - spans[0]).sum())) if is_left else joined(blocks.data, spans)
            )
            self._pieces[kind][thread].append(piece)
        self._taken += blocks.length
        if blocks.damage:
            self.damage = (
                f"{self.name} is damaged at byte {self._taken} ({blocks.damage}); only what comes before was read."
            )
        return blocks.length

    def _take(self, kind: int, payload: bytes) -> None:
        if kind == fmt.END:
            self.ended = True
        elif kind == fmt.NOTES:
            for note in filter(None, [decoding.decode_note(line) for line in payload.splitlines()]):
                self._notes[type(note)].append(note)

    def _admit(self, kind: int, thread: int) -> None:
        by_thread = self._pieces.setdefault(kind, {})
        if len(by_thread) >= fmt.MAX_THREADS and thread not in by_thread:
            raise Damage(f"it has more threads than the limit of {fmt.MAX_THREADS}")
        by_thread.setdefault(thread, [])

    def _pieces_of(self, kind: int, thread: int | None) -> list[Piece]:
        by_thread = self._pieces.get(kind, {})
        return [piece for each in by_thread.values() for piece in each] if thread is None else by_thread.get(thread, [])


def rows_of(logs: Sequence[ProcessLog], table: Table, thread_of_first: int | None = None) -> Columns:
    """The rows of one log after the other, with a `process` column that indexes `logs`."""
    pieces = [log._pieces_of(table.kind, None if number else thread_of_first) for number, log in enumerate(logs)]
    process = np.repeat(np.arange(len(logs), dtype=np.int32), [_count(table, each) for each in pieces])
    return decoding.decode_rows(table, [piece for each in pieces for piece in each]).replace(process=process)


def _count(table: Table, pieces: list[Piece]) -> int:
    return sum(map(len, pieces)) // table.row_size


@dataclass
class Recording:
    folder: Path
    logs: list[ProcessLog]
    damage: list[str] = field(default_factory=list)


def read_run(folder: Path, *of_other_hosts: Path) -> Recording:
    paths: dict[str, Path] = {}  # by name, since a file may have been copied from one folder to another
    for each in (folder, *of_other_hosts):
        check_is_run(each)
        paths = {path.name: path for path in each.glob(f"*{fmt.SUFFIX}")} | paths
    is_large = sum(map(_size, paths.values())) > LARGEST_HELD_BYTES
    buffer = memoryview(bytearray(CHUNK_BYTES))  # one for all, since fresh memory costs more than filling it
    logs = [_read_file(paths[name], is_large, buffer) for name in sorted(paths)]
    damage = [log.damage for log in logs if log.damage]
    usable = [log for log in logs if log.notes(notes.Process)]
    if damage and not usable:
        raise UnstallError(damage[0])
    return Recording(folder, usable, damage)


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):  # reading it will say why
        return path.stat().st_size
    return 0


def _read_file(path: Path, leave_on_disk: bool, buffer: memoryview) -> ProcessLog:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return ProcessLog(str(path), damage=f"{path} is not an unstall recording.")
        if status.st_size > fmt.MAX_FILE:
            return ProcessLog(str(path), damage=f"{path} is larger than the limit of {fmt.MAX_FILE:,} bytes.")
        # The program may change its working folder before it asks for the rest.
        log = ProcessLog(os.path.abspath(path) if leave_on_disk else str(path), is_on_disk=leave_on_disk)
        with path.open("rb") as file:
            while not log.damage and (count := file.readinto(buffer[: status.st_size - log.size])):
                log.feed(buffer[:count])
        log.size = status.st_size
        return log
    except OSError as error:
        return ProcessLog(str(path), damage=f"{path} cannot be read: {error.strerror}.")


def parse(data: bytes, name: str) -> ProcessLog:
    log = ProcessLog(name)
    log.feed(data)
    return log
