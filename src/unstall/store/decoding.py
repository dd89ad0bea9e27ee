"""From the bytes of blocks to notes, and to rows as columns."""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.masked import masked
from unstall.store.tables import Table
from unstall.timeline import facts
from unstall.timeline import table as timeline
from unstall.timeline.table import Array

T = TypeVar("T", bound=timeline.Table)
NANOSECOND = 1e-9
_CACHED_ROWS = 1 << 13
# Single bytes are codes, on which no arithmetic is done.
_READ_AS: dict[str, type] = {"?": bool, "B": np.uint8, **dict.fromkeys(("f", "d", *tables.STRUCT_CODES), np.float64)}
_COUNTS = frozenset({"rank", "world_size", "cores", "num_workers", "prefetch_factor"})
_LARGEST_NUMBER = 2**63


class Damage(Exception):
    pass


@functools.cache
def row_type(table: Table) -> np.dtype[Any]:
    codes = {**tables.STRUCT_CODES, "?": "B"}
    return np.dtype([(name, "<" + codes.get(code, code)) for name, code in table.columns.items()])


class Rows(timeline.Table):
    """The columns of a stored table, as `store.tables` names them, and any that were added since."""

    def __init__(self, **columns: Array) -> None:
        vars(self).update(columns)

    def __getattr__(self, name: str) -> Array:
        raise AttributeError(f"no column {name!r} among {list(vars(self))}")

    def typed(self, kind: type[T]) -> T:
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})


def decode_rows(table: Table, payloads: Sequence[bytes | bytearray]) -> Rows:
    count, done = sum(map(len, payloads)) // table.row_size, 0
    columns: dict[str, Array] = {
        name: np.empty(count, _READ_AS.get(code, np.int64)) for name, code in table.columns.items()
    }
    # Many small payloads are quicker to take together, and a large one in parts that stay in the processor's cache.
    for payload in payloads if count > _CACHED_ROWS * len(payloads) else [b"".join(payloads)]:
        stored = np.frombuffer(payload, row_type(table))
        for part in (stored[first : first + _CACHED_ROWS] for first in range(0, len(stored), _CACHED_ROWS)):
            rows, done = slice(done, done + len(part)), done + len(part)
            for name, code in table.columns.items():
                columns[name][rows] = part[name]
                if code in tables.STRUCT_CODES:
                    columns[name][rows] *= NANOSECOND
    return Rows(**columns)


def decode_marks(payload: bytes | bytearray, origin_ns: int) -> Rows:
    """The origin is added before rounding, so that a mark and a row of the same instant get the same time."""
    raw = np.frombuffer(payload, "<u8")
    codes, nanoseconds = raw.astype(np.uint8), (raw >> np.uint64(fmt.MARK_SHIFT)).view(np.int64)
    nanoseconds += origin_ns
    return Rows(time=nanoseconds * NANOSECOND, activity=codes & (fmt.BEGINS - 1), begins=codes >= fmt.BEGINS)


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
