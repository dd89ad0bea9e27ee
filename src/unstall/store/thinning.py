"""Keeps a run under its cap on disk: once a host has used most of it, records are added up and no longer kept."""

from __future__ import annotations

import math
import struct

from unstall.store import format as fmt
from unstall.store import tables
from unstall.store.folding import Fold

MB = 1_000_000  # the unit in which users give the cap
DEFAULT_CAP = 500 * MB  # for each host
SMALLEST_CAP = 10 * MB  # so that one flush is small beside it
DETAIL_SHARE = 0.7
# Afterwards each file may grow by this share of its size, so that together they stay under the cap.
_GROWTH = 0.3
_LEAST_GROWTH = 16_384
# A trainer that starts after that, as on a requeue, first records this share of the cap in detail.
LATECOMERS_SHARE = 1 / 256
# Each time that half of what is left has been used, flushes are kept this many times more rarely.
_RARER = 4

# Running totals, of which the latest row says all; and readings, which stand alone.
_TOTALS = frozenset(table.kind for table in (tables.SPAN_TOTALS, tables.COUNTS))
_READINGS = frozenset(
    table.kind
    for table in (
        tables.USAGE,
        tables.SAMPLES,
        tables.MEMORY,
        tables.HOST,
        tables.STOLEN,
        tables.PROCESSES,
        tables.GPUS,
    )
)
_NAME = slice(8, 12)  # in a row of a running total

Payloads = dict[int, dict[int, bytes]]  # by thread, then by kind


class Thinner:
    """It lets through the totals and readings of ever fewer flushes, so that their sum has a limit."""

    def __init__(self, origin: int, written: int, last_marks: dict[int, int]) -> None:
        self._origin = origin
        self._folds = {thread: Fold(origin, mark) for thread, mark in last_marks.items()}
        self._written_rows: dict[int, tuple[float, ...]] = {}
        self._totals: dict[tuple[int, bytes], bytes] = {}
        self._base, self._allowance = written, max(_LEAST_GROWTH, _GROWTH * written)
        self._passed_over = 0

    def has_room(self, written: int) -> bool:
        return written - self._base < self._allowance

    def thin(self, payloads: Payloads, written: int, *, last: bool) -> Payloads:
        """What to write in place of `payloads`. `written` is the file's size."""
        self._add_up(payloads, last)
        self._passed_over += 1
        if not last and self._passed_over < self._keeps_one_in(written):
            return {}
        self._passed_over = 0
        kept = {
            thread: {kind: rows for kind, rows in own.items() if kind in _READINGS} for thread, own in payloads.items()
        }
        kept.setdefault(0, {}).update(self._take_totals())
        for thread, fold in self._folds.items():
            if (totals := fold.row()) != self._written_rows.get(thread):
                self._written_rows[thread] = totals
                kept.setdefault(thread, {})[tables.FOLDED.kind] = tables.FOLDED.pack(*totals)
        return kept

    def only_totals(self, payloads: Payloads, *, last: bool) -> Payloads:
        self._add_up(payloads, last)
        return {0: self._take_totals()} if last and self._totals else {}

    def _take_totals(self) -> dict[int, bytes]:
        totals, self._totals = self._totals, {}
        kinds = {kind for kind, _ in totals}
        return {kind: b"".join(row for (own, _), row in totals.items() if own == kind) for kind in kinds}

    def _keeps_one_in(self, written: int) -> float:
        left = 1 - (written - self._base) / self._allowance
        return float(_RARER ** int(-math.log2(left))) if left > 0 else math.inf

    def _add_up(self, payloads: Payloads, last: bool) -> None:
        for thread, own in payloads.items():
            if thread not in self._folds and tables.MARKED_STEPS.kind in own:
                self._folds[thread] = Fold(self._origin, None)
            for kind in _TOTALS & own.keys():
                for (row,) in struct.iter_unpack(f"{tables.TABLES[kind].row_size}s", own[kind]):
                    self._totals[kind, row[_NAME]] = row
        collections = payloads.get(0, {}).get(tables.COLLECTIONS.kind, b"")
        for thread, fold in self._folds.items():
            fold.add(payloads.get(thread, {}), collections, last=last)


def last_mark(payloads: dict[int, bytes]) -> int | None:
    marks = payloads.get(fmt.MARKS)
    return int.from_bytes(marks[-8:], "little") if marks else None
