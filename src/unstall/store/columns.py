"""Rows held as one array a column."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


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
        return Columns(**{name: column[rows] for name, column in vars(self).items()})

    def where(self, mask: Array) -> Columns:
        """As indexing, but with no copy if every row is kept: the result must not be written to."""
        return self if mask.all() else self[mask]

    def replace(self, **columns: Array) -> Columns:
        """The same rows, with these columns added or replaced."""
        return Columns(**{**vars(self), **columns})

    def sorted_by(self, name: str) -> Columns:
        column = vars(self)[name]
        return self if np.all(column[:-1] <= column[1:]) else self[np.argsort(column, kind="stable")]

    @staticmethod
    def join(parts: Iterable[Columns]) -> Columns:
        first, *rest = parts
        if not rest:
            return first
        return Columns(**{name: np.concatenate([vars(part)[name] for part in (first, *rest)]) for name in vars(first)})
