"""Small operations on columns."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal

import numpy as np

from unstall.timeline.table import Array, Codes, Flags, Floats, Integers, is_sorted

_CACHED_ROWS = 1 << 15
_LENGTHS = 1e-6 * 4.0 ** np.arange(15)
LENGTH_CLASSES = len(_LENGTHS) + 1


def chunks(count: int) -> Iterator[slice]:
    """Few enough rows at a time that what is made of them stays in the processor's cache."""
    return (slice(first, first + _CACHED_ROWS) for first in range(0, count, _CACHED_ROWS))


def count_before(times: Array, instants: Array, *, or_at: bool = False) -> Integers:
    """For each instant, how many of the rising `times` come before it."""
    return np.searchsorted(times, instants, side="right" if or_at else "left")


def take(values: Array, index: Array, missing: float) -> Array:
    """`values[index]`, with `missing` where the index is -1 or one past the end."""
    if not len(values):
        return np.full(len(index), missing, dtype=values.dtype)
    taken = values.take(index, mode="clip")
    taken[(index < 0) | (index >= len(values))] = missing
    return taken


def renumbered(rows: Array, is_kept: Array) -> Integers:
    """Where these rows of a table are once only `is_kept` is left of it, or -1."""
    return take(np.where(is_kept, np.cumsum(is_kept) - 1, -1), rows, -1)


def sum_by(group: Array, values: Array, groups: int) -> Floats:
    """Rows of group -1 are left out."""
    return np.bincount(np.add(group, 1, dtype=np.int64), values, groups + 1)[1:].astype(float, copy=False)


def share_by(group: Array, is_chosen: Array, weight: Array, groups: int) -> Floats:
    """Of each group's weight. NaN for a group with no rows."""
    chosen, whole = (sum_by(group, weight * each, groups) for each in (is_chosen, 1))
    return np.asarray(np.divide(chosen, whole, out=np.full(groups, np.nan), where=whole > 0))


def length_class(seconds: Array) -> Codes:
    """By factors of four from a microsecond on, so that rare stalls are not pooled with what happens at every step."""
    return np.searchsorted(_LENGTHS, seconds).astype(np.uint8)


def count_by(group: Array, groups: int) -> Integers:
    return np.bincount(group[group >= 0], minlength=groups)


def sums_between(values: Array, bounds: Array) -> Floats:
    """The sum of the rows from each of the rising `bounds` to the next."""
    sums, filled = np.zeros(max(0, len(bounds) - 1)), np.flatnonzero(bounds[1:] > bounds[:-1])
    if len(filled):
        sums[filled] = np.add.reduceat(values[: bounds[filled[-1] + 1]], bounds[filled])
    return sums


def max_by(group: Array, values: Array, groups: int) -> Floats:
    """NaN for a group with no rows."""
    result = np.full(groups + 1, np.nan)
    if len(group):
        first = stretches(group)[0]
        np.fmax.at(result, group[first], np.fmax.reduceat(values, first))
    return result[:-1]


def stretches(key: Array) -> tuple[Integers, Integers]:
    """The first and the last row of each stretch of rows with one key."""
    first = np.flatnonzero(np.append(True, key[1:] != key[:-1])[: len(key)])
    return first, np.append(first[1:], len(key))[: len(first)] - 1


def place_in_group(group: Array) -> Integers:
    """0 for each group's first row, 1 for its second, and so on."""
    if is_sorted(group):
        first, last = stretches(group)
        return np.asarray(np.arange(len(group)) - np.repeat(first, last + 1 - first))
    order = np.argsort(group, kind="stable")
    places = np.empty(len(group), dtype=np.int64)
    places[order] = place_in_group(group[order])
    return places


def last_where(mask: Array) -> Array:
    """For each row, the latest row up to it where `mask` holds, or -1."""
    return np.maximum.accumulate(np.where(mask, np.arange(len(mask), dtype=np.int32), np.int32(-1)))


def next_where(mask: Array) -> Array:
    """For each row, the earliest row from it on where `mask` holds, or the number of rows."""
    return len(mask) - 1 - last_where(mask[::-1])[::-1]


def is_on(switched_on: Array, switched_off: Array, *, backwards: bool = False) -> Flags:
    """For each row, whether the latest switch up to it, or `backwards` the earliest from it on, was one to on.

    A carry runs through a sum in the same way, so it adds two long integers that have a bit for each row. That is
    five times as quick as any running maximum, which is 6% of the time of a long report.
    """
    order: Literal["big", "little"] = "big" if backwards else "little"
    makes, passes = (
        int.from_bytes(np.packbits(mask, bitorder=order).tobytes(), order)
        for mask in (switched_on, switched_on | ~switched_off)
    )
    carries = ((passes + makes) ^ passes ^ makes) >> 1
    packed = np.frombuffer(carries.to_bytes((len(switched_on) + 7) // 8, order), np.uint8)
    return np.unpackbits(packed, count=len(switched_on), bitorder=order).view(bool)


def is_among(codes: Array, wanted: Collection[int]) -> Flags:
    found = np.zeros(len(codes), dtype=bool)
    for code in wanted:
        found |= codes == int(code)  # with a member of an enum, numpy would first widen every code
    return found


def ratio(numerator: Array, denominator: Array) -> Floats:
    """0 where the denominator is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


def without_nan(values: Array) -> Array:
    return values[~np.isnan(values)]


def mean(values: Array) -> float | None:
    known = without_nan(values)
    return float(known.mean()) if len(known) else None


def median(values: Array) -> float | None:
    known = without_nan(values)
    return float(np.median(known)) if len(known) else None


def known_sum(counts: Array) -> int | None:
    """A killed worker takes its last records with it, so batches of unknown size count as average ones."""
    known = counts[counts >= 0]
    return round(float(known.mean()) * len(counts)) if len(known) else None
