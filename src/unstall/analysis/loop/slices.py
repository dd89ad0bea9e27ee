"""Cuts a run of any length down to what a chart can hold, without losing its spikes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.idle import Spans
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.timeline.arrays import stretches, take
from unstall.timeline.codes import Category
from unstall.timeline.table import Array, Codes, Floats, Intervals

FEWEST_STEPS_TO_ALIGN = 20


def lost_in_slices(spans: Spans, edges: Array) -> Array:
    """Seconds lost between each two edges, by category. A wait's loss is at its end: queued work covers its start."""
    begun = np.searchsorted(spans.start, edges)
    by_edge = np.repeat(np.arange(len(edges)) * len(Category), np.diff(begun, prepend=0))
    cells = np.bincount(by_edge + spans.category[: begun[-1]], spans.lost[: begun[-1]], len(edges) * len(Category))
    so_far = np.cumsum(cells.reshape(len(edges), len(Category)), axis=0, dtype=float)
    cut = np.flatnonzero(begun)
    last = spans[begun[cut] - 1]
    so_far[cut, last.category] -= (last.end - edges[cut]).clip(0, last.lost)
    return np.diff(so_far, axis=0).clip(min=0)


class LostByRank(NamedTuple):
    edges: Array  # of the slices, on the job's clock
    lost: Array  # seconds, by rank, slice and category
    in_loop: Array  # the seconds of each slice that lie in each rank's loop


def lost_by_rank(job: Job, clock: JobClock, *slicings: Array) -> list[LostByRank]:
    """For each array of edges. They are taken together, so that a large job's ranks are read once for them all."""

    def of_rank(rank: Rank) -> list[Array]:
        return [lost_in_slices(rank.spans, edges + clock.zero(rank)).astype(np.float32) for edges in slicings]

    def in_loop(edges: Array) -> Array:
        return np.array([np.diff((edges + clock.zero(rank)).clip(rank.start, rank.end)) for rank in job.ranks])

    by_slicing = zip(*job.map(of_rank), strict=True)
    return [LostByRank(edges, np.array(lost), in_loop(edges)) for edges, lost in zip(slicings, by_slicing, strict=True)]


def turn_ends(rank: Rank) -> Array:
    """Workers deliver in turns, so waits repeat every few steps. Each full turn's end; with few, each step's."""
    busiest = max(rank.loaders, key=lambda loader: len(loader.next_calls), default=None)
    steps = max(1, busiest.worker_count) if busiest else 1
    ends = rank.steps.end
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


@dataclass(frozen=True, eq=False)
class Phases(Intervals):
    category: Codes
    lost: Floats


def phases(spans: Spans) -> Phases:
    """With neighbours of one category joined."""
    first, last = stretches(spans.category)
    lost = np.add.reduceat(spans.lost, first) if len(first) else spans.lost
    return Phases(spans.start[first], spans.end[last], spans.category[first], lost)
