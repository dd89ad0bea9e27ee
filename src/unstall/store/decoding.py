"""From the bytes of blocks to notes, and to rows as columns."""

from __future__ import annotations

import functools
import json
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.blocks import CHUNK_BYTES, Damage, Piece
from unstall.store.columns import Array, Columns
from unstall.store.masked import masked
from unstall.store.tables import Table
from unstall.timeline import facts

NANOSECOND = 1e-9
# Single bytes are codes, on which no arithmetic is done.
_READ_AS: dict[str, type] = {"?": bool, "B": np.uint8, **dict.fromkeys(("f", "d", *tables.STRUCT_CODES), np.float64)}
_COUNTS = frozenset({"rank", "world_size", "cores", "num_workers", "prefetch_factor"})
_LARGEST_NUMBER = 2**63


@functools.cache
def row_type(table: Table) -> np.dtype[Any]:
    codes = {**tables.STRUCT_CODES, "?": "B"}
    return np.dtype([(name, "<" + codes.get(code, code)) for name, code in table.columns.items()])


def decode_rows(table: Table, pieces: Sequence[Piece]) -> Columns:
    count = sum(map(len, pieces)) // table.row_size
    columns: dict[str, Array] = {
        name: np.empty(count, _READ_AS.get(code, np.int64)) for name, code in table.columns.items()
    }
    for rows, raw in _chunks(pieces, row_type(table)):
        for name, code in table.columns.items():
            part = columns[name][rows]
            part[:] = raw[name]
            if code in tables.STRUCT_CODES:
                part *= NANOSECOND
    return Columns(**columns)


def decode_marks(pieces: Sequence[Piece], origin_ns: int) -> Columns:
    """The origin is added before rounding, so that a mark and a row of the same instant get the same time."""
    count = sum(map(len, pieces)) // fmt.MARK_SIZE
    time, codes = np.empty(count), np.empty(count, dtype=np.uint8)
    for rows, raw in _chunks(pieces, np.dtype("<u8")):
        codes[rows] = raw
        part = time[rows]
        part[:] = (raw >> np.uint64(fmt.MARK_SHIFT)).view(np.int64) + origin_ns
        part *= NANOSECOND
    return Columns(time=time, activity=codes & (fmt.BEGINS - 1), begins=codes >= fmt.BEGINS)


def _chunks(pieces: Sequence[Piece], dtype: np.dtype[Any]) -> Iterator[tuple[slice, Any]]:
    """Each with its rows. A chunk fits in the processor's cache, where it stays while its columns are taken out."""
    held: list[bytes] = []
    done = size = 0
    for number, piece in enumerate(pieces, 1):
        held.append(bytes(piece))
        size += len(piece)
        if size >= CHUNK_BYTES // 8 or number == len(pieces):
            raw = np.frombuffer(b"".join(held), dtype)
            yield slice(done, done + len(raw)), raw
            held, done, size = [], done + len(raw), 0


@functools.lru_cache(maxsize=4096)  # workers write much the same frames and stacks
def decode_note(line: bytes) -> facts.Fact | None:
    """The note on this line, or None if it is of a kind that a later release added."""
    try:
        name, fields = json.loads(line)
        kind = notes.KINDS.get(name)
        if kind is None:
            return None
        hints = _hints(name)
        known = {key: value for key, value in fields.items() if key in hints}
        if not all(_fits(value, hints[key]) for key, value in known.items()):
            raise TypeError(name)
        for key in _COUNTS.intersection(known):
            if type(known[key]) is int and not 0 <= known[key] <= fmt.MAX_COUNT:
                raise Damage(f"a note claims {known[key]} for {key}, outside the limits of 0 and {fmt.MAX_COUNT}")
        return masked(kind(**known))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Damage("a note is malformed") from None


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
def _hints(tag: str) -> dict[str, Any]:
    return typing.get_type_hints(notes.KINDS[tag])
