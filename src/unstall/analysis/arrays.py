"""Small array operations that the analysis shares."""

from __future__ import annotations

import numpy as np

from unstall.store.columns import Array


def find(keys: Array, wanted: Array) -> Array:
    """Where each of `wanted` stands in `keys`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
    return np.where(keys[found] == wanted, found, -1)


def take(values: Array, index: Array, missing: float) -> Array:
    """`values[index]`, with `missing` where the index is -1 or one past the end."""
    return np.append(values, np.array([missing], dtype=values.dtype))[index]


def sum_by(group: Array, values: Array, groups: int) -> Array:
    """Rows of group -1 are left out."""
    if group.dtype.kind == "u":
        return np.bincount(group, values, groups).astype(float)
    return np.bincount(group + 1, values, groups + 1)[1:].astype(float)


def max_by(group: Array, values: Array, groups: int) -> Array:
    """NaN for a group with no rows."""
    result = np.full(groups + 1, np.nan)
    np.fmax.at(result, group, values)
    return result[:-1]


def place_in_group(group: Array) -> Array:
    """0 for each group's first row, 1 for its second, and so on."""
    order = np.argsort(group, kind="stable")
    places = np.empty(len(group), dtype=np.int64)
    places[order] = np.arange(len(group)) - np.searchsorted(group[order], group[order])
    return places


def places_among(sparse: Array, dense: Array) -> Array:
    """`np.searchsorted(sparse, dense, side="right")` where both are sorted, with one search for each of the few."""
    bounds = np.concatenate([[0], np.searchsorted(dense, sparse), [len(dense)]])
    return np.repeat(np.arange(len(sparse) + 1, dtype=np.int32), np.diff(np.maximum.accumulate(bounds)))


def last_where(mask: Array) -> Array:
    """For each row, the latest row up to it where `mask` holds, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask), dtype=np.int32), np.int32(-1)))


def next_where(mask: Array) -> Array:
    """For each row, the earliest row from it on where `mask` holds, or the number of rows."""
    return len(mask) - 1 - last_where(mask[::-1])[::-1]


def is_among(codes: Array, wanted: tuple[int, ...]) -> Array:
    lookup = np.zeros(256, dtype=bool)
    lookup[list(wanted)] = True
    return lookup[codes]


def ratio(numerator: Array, denominator: Array) -> Array:
    """0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def mean(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def median(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else None


def growth(times: Array, totals: Array, start: float, end: float) -> float | None:
    """How much a running total rose between two instants."""
    known = totals >= 0
    if known.sum() < 2:
        return None
    before, after = np.interp([start, end], times[known], totals[known])
    return float(after - before)
