"""Puts every instant of the loop in one category."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.timeline.arrays import chunks, count_before, is_among, is_on, sum_by, take
from unstall.timeline.codes import Activity, Category, category_of
from unstall.timeline.model import HostSpans, Timeline
from unstall.timeline.table import Array, Codes, Flags, Floats, Integers, Intervals

_FORWARDS = (Activity.FORWARD, Activity.COMPILED)
_CATEGORY_OF = bytes(map(category_of, range(256)))


@dataclass(frozen=True, eq=False)
class HostTime(Intervals):
    """The loop as touching spans. A pause of the collector is a span of its own."""

    activity: Codes
    category: Codes


def host_time_of(timeline: Timeline, loop: tuple[float, float], at_boundaries: Intervals) -> HostTime:
    """`at_boundaries` are the calls into loaders that belong to an epoch's start or end."""
    spans, collections = timeline.spans, timeline.collections
    category = np.frombuffer(bytearray(spans.activity.tobytes()).translate(_CATEGORY_OF), np.uint8)
    if timeline.traced is None:  # a trace shows the operators themselves
        category[_is_unmarked_forward(spans, timeline.steps.time)] = Category.forward
    pauses = np.column_stack([collections.start, collections.end]).ravel()
    cuts = np.concatenate([pauses, spans.end[-1:]])
    cuts = np.sort(np.append(cuts[(cuts > loop[0]) & (cuts < loop[1])], loop[0]))
    first, last = np.searchsorted(spans.start, loop[0], side="right"), np.searchsorted(spans.start, loop[1])
    places = count_before(spans.start[first:last], cuts, or_at=True)
    edges = np.insert(spans.start[first:last], np.append(places, last - first), np.append(cuts, loop[1]))
    cut_from = np.where(cuts < spans.end.max(initial=-np.inf), first + places - 1, -1)
    activity, category = (
        np.insert(codes[first:last], places, take(codes, cut_from, outside))
        for codes, outside in ((spans.activity, Activity.OTHER), (category, Category.other))
    )
    start, end = edges[:-1], edges[1:]
    waits = np.flatnonzero(activity == Activity.NEXT)
    call = count_before(at_boundaries.start, end[waits]) - 1
    category[waits[start[waits] < take(at_boundaries.end, call, -np.inf)]] = Category.epoch_boundary
    bounds = np.maximum.accumulate(np.concatenate([[0], np.searchsorted(start, pauses), [len(start)]]))
    category[np.repeat(np.arange(len(pauses) + 1) % 2 == 1, np.diff(bounds))] = Category.gc
    if len(timeline.marked_steps) and not len(timeline.steps):  # the steps' work is of a kind that we cannot see
        category[category == Category.other] = Category.forward
    category[over_gaps(Intervals(start, end), timeline.gaps)] = Category.other
    return HostTime(start, end, activity, category)


def _is_unmarked_forward(spans: HostSpans, step_times: Array) -> Flags:
    """Plain tensor code that belongs to the forward pass: a loss, the glue between modules, or a whole model."""
    activity = spans.activity
    forward, loading = is_among(activity, _FORWARDS), is_among(activity, (Activity.NEXT, Activity.ITER))
    backward, update = activity == Activity.BACKWARD, activity == Activity.UPDATE
    leads_to_backward = is_on(backward, forward | update | loading, backwards=True)
    ends_step = np.zeros(len(spans) + 1, dtype=bool)
    ends_step[count_before(spans.start, step_times)] = True
    pass_goes_on = is_on(forward | backward | (activity == Activity.LOSS), update | ends_step[1:], backwards=True)
    within_pass = is_on(forward, backward | update) & pass_goes_on
    return np.asarray((activity == Activity.OTHER) & (leads_to_backward | within_pass))


def over_gaps(spans: Intervals, gaps: Intervals) -> Integers:
    """The spans that only seem long, because the records that would have ended them were dropped."""
    firsts, lasts = count_before(spans.end, gaps.end), count_before(spans.start, gaps.end)
    return firsts[firsts < lasts]


def by_category(category: Array, seconds: Array) -> Floats:
    parts = (sum_by(category[rows], seconds[rows], len(Category)) for rows in chunks(len(category)))
    return sum(parts, np.zeros(len(Category)))


def named(seconds: Array) -> dict[str, float]:
    """From a figure for each category."""
    return dict(zip(Category.__members__, seconds.tolist(), strict=True))


def spans_in(spans: HostTime, *categories: int) -> Integers:
    return np.flatnonzero(is_among(spans.category, categories))


def profiling_s(spans: HostTime) -> float:
    """The time that went to our own work for `--trace` and `--layers`."""
    return float(spans[spans.activity == Activity.PROFILER].seconds.sum())
