"""Finds the rows of one table that the rows of another refer to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from unstall.timeline.table import Array, Integers

# A table with a cell for every possible key is several times quicker than sorting, while it stays this small.
_MOST_CELLS_A_KEY = 8


def find(keys: Array, wanted: Array) -> Integers:
    """Where each of the integers `wanted` first stands in `keys`, or -1."""
    return find_rows([keys], [wanted])


def find_rows(keys: Sequence[Array], wanted: Sequence[Array]) -> Integers:
    """As `find`, for keys of several columns, such as an epoch, a worker and a batch's number."""
    count = len(keys[0])
    if not count:
        return np.full(len(wanted[0]), -1)
    ranges = [(int(column.min()), int(column.max())) for column in keys]
    cells = math.prod(high - low + 1 for low, high in ranges)
    if cells > _MOST_CELLS_A_KEY * count:
        return _find_by_sorting(joint_key(*keys), joint_key(*wanted))
    table = np.full(cells + 1, -1)
    table[_cells(keys, ranges)[::-1]] = np.arange(count - 1, -1, -1)
    return table.take(_cells(wanted, ranges))


def _cells(columns: Sequence[Array], ranges: list[tuple[int, int]]) -> Integers:
    """Each row's place in a table of all that the ranges allow, or -1."""
    cells, is_outside = np.zeros(len(columns[0]), dtype=np.int64), np.zeros(len(columns[0]), dtype=bool)
    for column, (low, high) in zip(columns, ranges, strict=True):
        is_outside |= (column < low) | (column > high)
        if high > low:
            cells *= high - low + 1
            cells += column
            cells -= low
    cells[is_outside] = -1
    return cells


def _find_by_sorting(keys: Array, wanted: Array) -> Integers:
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, found, -1)


def joint_key(*columns: Array) -> Array:
    """One number for each row of integers. It wraps, and is unique for all practical purposes."""
    key = np.zeros(len(columns[0]), dtype=np.uint64)
    for column in columns:
        key *= np.uint64(0x9E3779B97F4A7C15)
        key += column.astype(np.int64).view(np.uint64)
    return key
