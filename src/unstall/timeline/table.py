"""Rows held as one read-only array for each column, since a long job has millions of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from typing_extensions import Self

Array = NDArray[Any]
Floats = NDArray[np.float64]  # instants and durations are seconds; NaN is unknown
Integers = NDArray[np.int64]  # -1 is unknown, or no row
Codes = NDArray[np.uint8]
Flags = NDArray[np.bool_]

_DTYPES: dict[object, type] = {"Floats": np.float64, "Integers": np.int64, "Codes": np.uint8, "Flags": np.bool_}


@dataclass(frozen=True, eq=False)
class Table:
    """A subclass is a frozen dataclass that declares its columns."""

    def __post_init__(self) -> None:
        for column in vars(self).values():
            column.flags.writeable = False

    @classmethod
    def of(cls, **columns: ArrayLike) -> Self:
        """From lists or single values. A column that is left out is zero; with none at all the table is empty."""
        count = max((np.size(values) for values in columns.values() if np.ndim(values)), default=int(bool(columns)))
        types = {field.name: _DTYPES[field.type] for field in dataclasses.fields(cls)}
        values = dict.fromkeys(types, 0) | columns
        return cls(**{name: np.full(count, each, types.get(name)) for name, each in values.items()})

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0] if filled else cls.of()
        return cls(**{name: np.concatenate([vars(part)[name] for part in filled]) for name in vars(filled[0])})

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Array | slice) -> Self:
        """By a mask, by row numbers or by a slice."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)  # or the mask would be searched again for each column
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def replace(self, **columns: Array) -> Self:
        return type(self)(**vars(self) | columns)

    def sorted_by(self, column: Array) -> Self:
        return self if is_sorted(column) else self[np.argsort(column, kind="stable")]


def is_sorted(column: Array) -> bool:
    return bool((column[:-1] <= column[1:]).all())


@dataclass(frozen=True, eq=False)
class Instants(Table):
    time: Floats


@dataclass(frozen=True, eq=False)
class Intervals(Table):
    start: Floats
    end: Floats

    @property
    def seconds(self) -> Floats:
        return self.end - self.start
