"""Looks through a loader that mostly passes on another's batches: the inner one is what can be mended."""

from __future__ import annotations

import dataclasses

import numpy as np

from unstall.analysis.arrays import ratio, take
from unstall.analysis.loaders import Loader
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns

SMALLEST_INNER_SHARE = 0.5


def loaders_at_fault(trainer: Trainer) -> list[Loader]:
    """The trainer's own loaders, with each such wrapper replaced by its inner ones and their part of its lost time."""
    nested = [each for each in trainer.loaders if each.is_inner and (each.pulls.thread == trainer.thread).any()]
    innermost = [each for each in nested if not any(_holds(each, other) for other in nested if other is not each)]
    loaders = []
    for outer in (loader for loader in trainer.loaders if not loader.is_inner):
        inner = [_charged(each, outer) for each in innermost if _holds(outer, each)]
        is_wrapper = inner and sum(each.lost_s for each in inner) >= SMALLEST_INNER_SHARE * outer.lost_s
        loaders += inner if is_wrapper else [outer]
    return loaders


def _holds(outer: Loader, inner: Loader) -> bool:
    return bool((_call_around(outer.pulls, inner.pulls) >= 0).any())


def _call_around(calls: Columns, rows: Columns) -> Array:
    call = np.searchsorted(calls.start, rows.start, side="right") - 1
    return np.where(rows.end <= take(calls.end, call, -np.inf), call, -1)


def _charged(inner: Loader, outer: Loader) -> Loader:
    parts = (outer.pulls, outer.epochs)
    calls = Columns.join(Columns(start=rows.start, end=rows.end, lost=rows.lost) for rows in parts).sorted_by("start")
    lost_share = ratio(calls.lost, calls.end - calls.start)

    def charge(rows: Columns) -> Columns:
        call = _call_around(calls, rows)
        return rows.replace(lost=(rows.end - rows.start) * take(lost_share, call, 0), is_outermost=call >= 0)

    pulls, epochs, teardowns = map(charge, (inner.pulls, inner.epochs, inner.teardowns))
    is_alone = _call_around(pulls, teardowns) < 0
    teardowns = teardowns.replace(lost=teardowns.lost * is_alone, is_outermost=teardowns.is_outermost & is_alone)
    pulls = pulls.replace(at_boundary=pulls.place < np.maximum(epochs.workers[pulls.epoch], 1))
    return dataclasses.replace(inner, pulls=pulls, epochs=epochs, teardowns=teardowns, is_inner=False)
