"""Cuts a run of any length down to what a chart can hold, without losing its spikes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.arrays import chunks, stretches, take
from unstall.analysis.ledger import Bucket
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns

FEWEST_STEPS_TO_ALIGN = 20


def lost_in_slices(timeline: Columns, edges: Array) -> Array:
    """Seconds lost between each two edges, by bucket. Queued work covers a wait's start, so its loss is at its end."""
    begun = np.searchsorted(timeline.start, edges)
    by_edge = np.repeat(np.arange(len(edges)) * len(Bucket), np.diff(begun, prepend=0))
    cells = np.bincount(by_edge + timeline.bucket[: begun[-1]], timeline.lost[: begun[-1]], len(edges) * len(Bucket))
    so_far = np.cumsum(cells.reshape(len(edges), len(Bucket)), axis=0, dtype=float)
    cut = np.flatnonzero(begun)
    last = timeline[begun[cut] - 1]
    so_far[cut, last.bucket] -= (last.end - edges[cut]).clip(0, last.lost)
    return np.diff(so_far, axis=0).clip(min=0)


def covered(trainer: Trainer, edges: Array) -> Array:
    """How much of each slice lies in the trainer's loop."""
    return np.diff(edges.clip(trainer.start, trainer.end))


def turn_ends(trainer: Trainer) -> Array:
    """Workers deliver in turns, so waits repeat every few steps. Each full turn's end; with few, each step's."""
    busiest = max(trainer.loaders, key=lambda loader: len(loader.pulls), default=None)
    steps = max(1, busiest.worker_count) if busiest else 1
    ends = trainer.steps.end
    return ends[steps - 1 :: steps] if len(ends) >= steps * FEWEST_STEPS_TO_ALIGN else ends


def edges_between_steps(step_ends: Array, length: float, slices: int) -> Array:
    """About even, but never through a step, or each slice would show which part of the step it happened to hit."""
    even = np.linspace(0, length, slices + 1)
    if len(step_ends) < FEWEST_STEPS_TO_ALIGN:
        return even
    aligned = take(step_ends, np.searchsorted(step_ends, even), length)
    return np.unique(np.concatenate([[0], aligned.clip(0, length), [length]]))


def highest_in_slices(times: Array, values: Array, length: float, slices: int) -> Array:
    """The row of the highest value in each of the even slices that has any, in order of time."""
    place = (times * (slices / length)).astype(int).clip(0, slices - 1)
    highest = np.full(slices, -np.inf)
    np.fmax.at(highest, place, values)
    rows = np.flatnonzero(values == highest[place])
    return rows[np.unique(place[rows], return_index=True)[1]]


def extremes_in_slices(times: Array, values: Array, length: float, slices: int) -> Array:
    """The rows that keep a curve's peaks and its troughs."""
    return np.union1d(*(highest_in_slices(times, signed, length, slices) for signed in (values, -values)))


def in_parts(timeline: Columns) -> Iterator[Columns]:
    """A long timeline in parts that are quick to work on, each cut where the bucket changes."""
    first = 0
    for rows in chunks(len(timeline)):
        changes = np.flatnonzero(np.diff(timeline.bucket[rows]))
        if rows.start and len(changes):
            cut = rows.start + int(changes[0]) + 1
            yield timeline[first:cut]
            first = cut
    yield timeline[first:]


def phases(timeline: Columns) -> Columns:
    """The timeline with neighbours of one bucket joined: start, end, bucket and lost."""
    first, last = stretches(timeline.bucket)
    lost = np.add.reduceat(timeline.lost, first) if len(first) else timeline.lost
    return Columns(start=timeline.start[first], end=timeline.end[last], bucket=timeline.bucket[first], lost=lost)
