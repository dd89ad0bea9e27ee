"""Rows held as one array a column."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def constant(value: float, count: int, dtype: type = np.int64) -> Array:
    """A column that takes no memory, and cannot be written to."""
    return np.ndarray(count, dtype, np.array(value, dtype).tobytes(), strides=(0,))


def is_constant(column: Array) -> bool:
    return column.strides == (0,) and len(column) > 0


def is_sorted(column: Array) -> bool:
    return bool((column[:-1] <= column[1:]).all())


class Columns:
    def __init__(self, **columns: Array) -> None:
        vars(self).update(columns)

    def __getattr__(self, name: str) -> Array:
        raise AttributeError(f"no column {name!r} among {list(vars(self))}")

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Array | slice) -> Columns:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)  # or the mask would be searched again for each column
        return Columns(**{name: _chosen(column, rows) for name, column in self.by_name().items()})

    def by_name(self) -> dict[str, Array]:
        return vars(self)

    def where(self, mask: Array) -> Columns:
        """As indexing, but with no copy if every row is kept: the result must not be written to."""
        return self if mask.all() else self[mask]

    def replace(self, **columns: Array) -> Columns:
        """The same rows, with these columns added or replaced."""
        return Columns(**{**self.by_name(), **columns})

    def sorted_by(self, name: str) -> Columns:
        column = getattr(self, name)
        return self if is_sorted(column) else self[np.argsort(column, kind="stable")]

    def sort_by(self, name: str) -> None:
        """In place and a column at a time, so that a large table is never held twice."""
        columns = vars(self)
        if not is_sorted(columns[name]):
            order = np.argsort(columns[name], kind="stable")
            for each in columns:
                columns[each] = _chosen(columns[each], order)

    @staticmethod
    def join(parts: Iterable[Columns]) -> Columns:
        first, *rest = parts
        if not rest:
            return first
        return Columns(
            **{name: np.concatenate([getattr(part, name) for part in (first, *rest)]) for name in first.by_name()}
        )


class Selection(Columns):
    """Some rows of a wide table. A column is copied whenever it is asked for, and none is kept."""

    def __init__(self, source: Columns, rows: Array) -> None:
        self._source, self._rows = source, rows

    def __getattr__(self, name: str) -> Array:
        if name.startswith("_"):
            raise AttributeError(name)
        return _chosen(getattr(self._source, name), self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Array | slice) -> Columns:
        return self._source[self._rows[rows]]

    def by_name(self) -> dict[str, Array]:
        return self._source[self._rows].by_name()


def selected(source: Columns, mask: Array) -> Columns:
    """As `source.where(mask)`, for when few of the columns will be read."""
    return source if mask.all() else Selection(source, np.flatnonzero(mask))


def _chosen(column: Array, rows: Array | slice) -> Array:
    if is_constant(column) and isinstance(rows, np.ndarray):
        return constant(column[0], len(rows), column.dtype.type)
    return column[rows]
