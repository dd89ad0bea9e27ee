"""Small array operations that the analysis shares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from unstall.store.columns import Array, is_constant, is_sorted

_CHUNK_ROWS = 1 << 15
# With fewer rows than this, numpy's own way is quicker than the preparations for a better one.
FEW_ROWS = 1 << 10
# A table with a cell for every possible key beats sorting, while it is not much longer than the keys.
MOST_CELLS_A_KEY = 8
_MOST_TIMES_AN_INSTANT = 32


def chunks(count: int) -> Iterator[slice]:
    """Few enough rows at a time that what is made of them stays in the processor's cache."""
    return (slice(first, first + _CHUNK_ROWS) for first in range(0, count, _CHUNK_ROWS))


def count_before(times: Array, instants: Array, *, or_at: bool = False) -> Array:
    """`np.searchsorted(times, instants)`, but several times quicker for instants that are roughly in order."""
    if len(instants) < FEW_ROWS or len(times) < FEW_ROWS:
        return np.searchsorted(times, instants, side="right" if or_at else "left")
    counts = np.empty(len(instants), dtype=np.int64)
    for rows in chunks(len(instants)):
        counts[rows] = _count_nearby(times, instants[rows], or_at)
    return counts


def _count_nearby(times: Array, instants: Array, or_at: bool) -> Array:
    earliest, latest = instants.min(), instants.max()
    first = max(0, int(np.searchsorted(times, earliest)) - 1)
    near = times[first : np.searchsorted(times, latest, side="right") + 1]
    if len(near) > _MOST_TIMES_AN_INSTANT * len(instants) or np.isnan(latest) or not np.isfinite(near[[0, -1]]).all():
        return np.searchsorted(times, instants, side="right" if or_at else "left")
    # np.interp starts each search where the last one ended, which np.searchsorted does not.
    counts: Array = np.interp(instants, near, np.arange(first, first + len(near), dtype=float)).astype(np.int64)
    found = times.take(counts)
    if or_at:
        return counts + (found <= instants)
    counts += found < instants
    if (found == instants).any():
        repeated = np.flatnonzero(times.take(counts - 1) == instants)
        counts[repeated] = np.searchsorted(times, instants[repeated])
    return counts


def take(values: Array, index: Array, missing: float) -> Array:
    """`values[index]`, with `missing` where the index is -1 or one past the end."""
    if not len(values):
        return np.full(len(index), missing, dtype=values.dtype)
    taken = np.full(len(index), values[0]) if is_constant(values) else values.take(index, mode="clip")
    taken[(index < 0) | (index >= len(values))] = missing
    return taken


def sum_by(group: Array, values: Array, groups: int) -> Array:
    """Rows of group -1 are left out."""
    if not len(group) or (is_constant(values) and values[0] == 0):
        return np.zeros(groups)
    if groups > FEW_ROWS:
        return np.bincount(np.add(group, 1, dtype=np.int64), values, groups + 1)[1:]
    sums = np.zeros(max(groups, int(group.max()) + 1) + 1)
    for rows in chunks(len(group)):
        sums += np.bincount(np.add(group[rows], 1, dtype=np.int64), values[rows], len(sums))
    return sums[1:]


def sums_by_key(keys: Array, values: Array) -> tuple[Array, Array]:
    """The keys that occur, in order, and each one's sum. Keys are not negative, and values are positive."""
    if keys.max() > MOST_CELLS_A_KEY * len(keys) + FEW_ROWS:
        found, group = np.unique(keys, return_inverse=True)
        return found, np.bincount(group, values)
    sums = np.bincount(keys, values)
    return np.flatnonzero(sums), sums[sums != 0]


def sums_between(values: Array, bounds: Array) -> Array:
    """The sum of the rows from each of the rising `bounds` to the next."""
    sums, filled = np.zeros(max(0, len(bounds) - 1)), np.flatnonzero(bounds[1:] > bounds[:-1])
    if len(filled):
        sums[filled] = np.add.reduceat(values[: bounds[filled[-1] + 1]], bounds[filled])
    return sums


def max_by(group: Array, values: Array, groups: int) -> Array:
    """NaN for a group with no rows."""
    result = np.full(groups + 1, np.nan)
    if len(group) > FEW_ROWS and is_sorted(group):
        first = stretches(group)[0]
        result[group[first]] = np.fmax.reduceat(values, first)
    else:
        np.fmax.at(result, group, values)
    return result[:-1]


def stretches(key: Array) -> tuple[Array, Array]:
    """The first and the last row of each stretch of rows with one key."""
    first = np.flatnonzero(np.append(True, key[1:] != key[:-1])[: len(key)])
    return first, np.append(first[1:], len(key))[: len(first)] - 1


def order_by(group: Array) -> Array:
    """A stable argsort of small integers, which numpy does in linear time only if their type is small too."""
    is_small = len(group) > FEW_ROWS and group.min() >= -(2**15) and group.max() < 2**15
    return np.argsort(group.astype(np.int16) if is_small else group, kind="stable")


def place_in_group(group: Array) -> Array:
    """0 for each group's first row, 1 for its second, and so on."""
    if is_sorted(group):
        first, last = stretches(group)
        return np.asarray(np.arange(len(group)) - np.repeat(first, last + 1 - first))
    order = order_by(group)
    places = np.empty(len(group), dtype=np.int64)
    places[order] = place_in_group(group[order])
    return places


def last_where(mask: Array) -> Array:
    """For each row, the latest row up to it where `mask` holds, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask), dtype=np.int32), np.int32(-1)))


def next_where(mask: Array) -> Array:
    """For each row, the earliest row from it on where `mask` holds, or the number of rows."""
    return len(mask) - 1 - last_where(mask[::-1])[::-1]


def is_on(switched_on: Array, switched_off: Array, *, backwards: bool = False) -> Array:
    """For each row, whether the latest switch up to it, or `backwards` the earliest from it on, was one to on.

    That is how a carry runs through a sum, so two long integers with a bit for each row are added.
    """
    order: Literal["big", "little"] = "big" if backwards else "little"
    makes, passes = (
        int.from_bytes(np.packbits(mask, bitorder=order).tobytes(), order)
        for mask in (switched_on, switched_on | ~switched_off)
    )
    carries = ((passes + makes) ^ passes ^ makes) >> 1
    packed = np.frombuffer(carries.to_bytes((len(switched_on) + 7) // 8, order), np.uint8)
    return np.unpackbits(packed, count=len(switched_on), bitorder=order).view(bool)


def is_among(codes: Array, wanted: tuple[int, ...]) -> Array:
    found = np.zeros(len(codes), dtype=bool)
    for code in wanted:
        found |= codes == int(code)  # with a member of an enum, numpy would first widen every code
    return found


def ratio(numerator: Array, denominator: Array) -> Array:
    """0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def without_nan(values: Array) -> Array:
    unknown = np.isnan(values)
    return values[~unknown] if unknown.any() else values


def mean(values: Array) -> float | None:
    known = without_nan(values)
    return float(known.mean()) if len(known) else None


def median(values: Array) -> float | None:
    known = without_nan(values)
    return float(np.median(known)) if len(known) else None


def known_sum(counts: Array) -> int | None:
    """A killed worker takes its last records with it, so batches of unknown size count as average ones."""
    known = counts[counts >= 0] if counts.min(initial=0) < 0 else counts
    return round(float(known.mean()) * len(counts)) if len(known) else None
