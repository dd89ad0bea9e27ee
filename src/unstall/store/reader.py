"""Reads recordings. A file that is cut short or damaged gives every block before the fault."""

from __future__ import annotations

import functools
import json
import stat
import types
import typing
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unstall.errors import UnstallError
from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.columns import Columns
from unstall.store.folders import check_is_run
from unstall.store.tables import Table

N = TypeVar("N", bound=notes.Note)
NANOSECOND = 1e-9
_READ_AS: dict[str, type] = {"?": bool, "f": np.float64, "d": np.float64}
_COUNTS = frozenset({"rank", "world_size", "cores", "num_workers", "prefetch_factor"})
_LARGEST_NUMBER = 2**63
_NOTE_TYPES: dict[str, Any] = {kind.__name__: kind for kind in notes.Note.__subclasses__()}


class _Damage(Exception):
    pass


@dataclass(eq=False)
class ProcessLog:
    """All that one process recorded. Instants are seconds on its host's monotonic clock."""

    name: str
    origin: float = 0.0
    ended: bool = False
    damage: str | None = None
    _notes: dict[type, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _payloads: dict[int, dict[int, list[memoryview]]] = field(default_factory=lambda: defaultdict(dict))
    size: int = 0  # bytes

    @property
    def process(self) -> notes.Process:
        return self.notes(notes.Process)[0]

    def notes(self, kind: type[N]) -> list[N]:
        return self._notes.get(kind, [])

    def last(self, kind: type[N]) -> N | None:
        return next(reversed(self.notes(kind)), None)

    def names(self) -> dict[int, str]:
        return {name.id: name.text for name in self.notes(notes.Name)}

    def threads(self, kind: int) -> list[int]:
        return list(self._payloads.get(kind, ()))

    def rows(self, table: Table, thread: int | None = None) -> Columns:
        """A table's rows for one thread, or for all of them with a `thread` column."""
        if thread is None:
            parts = ((thread, self.rows(table, thread)) for thread in self.threads(table.kind) or [0])
            return Columns.join(part.replace(thread=np.full(len(part), thread)) for thread, part in parts)
        raw = np.frombuffer(self._bytes(table.kind, thread), row_type(table))
        return Columns(
            **{
                name: np.multiply(raw[name], NANOSECOND, dtype=np.float64)
                if code in tables.STRUCT_CODES
                else raw[name].astype(_READ_AS.get(code, np.int64))
                for name, code in table.columns.items()
            }
        )

    def marks(self, thread: int) -> Columns:
        raw = np.frombuffer(self._bytes(fmt.MARKS, thread), "<u8")
        codes = raw.astype(np.uint8)
        time = (raw >> np.uint64(fmt.MARK_SHIFT)) * NANOSECOND + self.origin
        return Columns(time=time, activity=codes & (fmt.BEGINS - 1), begins=codes >= fmt.BEGINS)

    def _bytes(self, kind: int, thread: int) -> bytes:
        return b"".join(self._payloads.get(kind, {}).get(thread, ()))

    def _take(self, kind: int, thread: int, payload: memoryview) -> None:
        if kind == fmt.END:
            self.ended = True
        elif kind == fmt.NOTES:
            for note in filter(None, [_decode_note(line) for line in bytes(payload).splitlines()]):
                self._notes[type(note)].append(note)
        elif kind == fmt.MARKS or kind in tables.TABLES:
            if len(payload) % (8 if kind == fmt.MARKS else tables.TABLES[kind].row_size):
                raise _Damage("a block does not hold whole rows")
            by_thread = self._payloads[kind]
            if len(by_thread) >= fmt.MAX_THREADS and thread not in by_thread:
                raise _Damage(f"it has more threads than the limit of {fmt.MAX_THREADS}")
            if len(payload):
                by_thread.setdefault(thread, []).append(payload)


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
    logs = [_read_file(paths[name]) for name in sorted(paths)]
    damage = [log.damage for log in logs if log.damage]
    usable = [log for log in logs if log.notes(notes.Process)]
    if damage and not usable:
        raise UnstallError(damage[0])
    return Recording(folder, usable, damage)


def _read_file(path: Path) -> ProcessLog:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return ProcessLog(str(path), damage=f"{path} is not an unstall recording.")
        if status.st_size > fmt.MAX_FILE:
            return ProcessLog(str(path), damage=f"{path} is larger than the limit of {fmt.MAX_FILE:,} bytes.")
        with path.open("rb") as file:
            if (start := parse(file.read(fmt.FILE_HEADER.size), str(path))).damage:
                return start
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        return ProcessLog(str(path), damage=f"{path} cannot be read: {error.strerror}.")


def parse(data: bytes, name: str) -> ProcessLog:
    log = ProcessLog(name, size=len(data))
    if not fmt.MAGIC.startswith(data[: len(fmt.MAGIC)]):
        log.damage = f"{name} is not an unstall recording."
    elif len(data) >= fmt.FILE_HEADER.size:
        _, version, origin = fmt.FILE_HEADER.unpack_from(data)
        if version > fmt.VERSION:
            raise UnstallError(
                f"{name} has format version {version}, and this unstall reads up to {fmt.VERSION}: upgrade unstall."
            )
        log.origin = origin * NANOSECOND
        _parse_blocks(memoryview(data), log)
    return log


def _parse_blocks(data: memoryview, log: ProcessLog) -> None:
    offset = fmt.FILE_HEADER.size
    try:
        while offset + fmt.BLOCK_HEADER.size <= len(data):
            kind, thread, length = fmt.BLOCK_HEADER.unpack_from(data, offset)
            if length > fmt.MAX_PAYLOAD:
                raise _Damage(f"a block claims {length} bytes, past the limit of {fmt.MAX_PAYLOAD}")
            end = offset + fmt.BLOCK_HEADER.size + length
            if end + fmt.CHECKSUM.size > len(data):
                return
            if fmt.CHECKSUM.unpack_from(data, end)[0] != zlib.crc32(data[offset:end]):
                raise _Damage("a checksum does not match")
            log._take(kind, thread, data[end - length : end])
            offset = end + fmt.CHECKSUM.size
    except _Damage as damage:
        log.damage = f"{log.name} is damaged at byte {offset} ({damage}); only what comes before was read."


def _decode_note(line: bytes) -> notes.Note | None:
    """The note on this line, or None if it is of a kind that a later release added."""
    try:
        name, fields = json.loads(line)
        kind = _NOTE_TYPES.get(name)
        if kind is None:
            return None
        hints = _hints(kind)
        known = {key: value for key, value in fields.items() if key in hints}
        if not all(_fits(value, hints[key]) for key, value in known.items()):
            raise TypeError(name)
        for key in _COUNTS.intersection(known):
            if type(known[key]) is int and not 0 <= known[key] <= fmt.MAX_COUNT:
                raise _Damage(f"a note claims {known[key]} for {key}, outside the limits of 0 and {fmt.MAX_COUNT}")
        note: notes.Note = kind(**known)
        return note
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _Damage("a note is malformed") from None


def _fits(value: object, hint: Any) -> bool:
    if isinstance(hint, types.UnionType):
        return any(_fits(value, option) for option in hint.__args__)
    if isinstance(hint, types.GenericAlias):
        if type(value) is not hint.__origin__:
            return False
        items: Any = value.values() if isinstance(value, dict) else value
        return all(_fits(item, hint.__args__[-1]) for item in items)
    if type(value) in (int, float):
        return hint in (float, type(value)) and abs(value) < _LARGEST_NUMBER  # type: ignore[arg-type]
    return isinstance(value, hint)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def row_type(table: Table) -> np.dtype[Any]:
    codes = {**tables.STRUCT_CODES, "?": "B"}
    return np.dtype([(name, "<" + codes.get(code, code)) for name, code in table.columns.items()])
