"""The loop's side of a recording as a list of things to do, cut to a size that replays quickly."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unstall.analysis.loaders.loader import Charged, Loader
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import is_among, last_where, next_where, ratio, take
from unstall.timeline.codes import MODEL_CATEGORIES, SAME_INSTANT_S, Category, Outcome
from unstall.timeline.table import Array, Codes, Floats, Integers, Intervals

# A longer run is replayed as samples: stretches of calls, each after a lead-in that fills the pipelines.
MAX_CALLS = 2400
STRETCH_CALLS = 128
LEAD_IN_CALLS = 48


class Call(enum.IntEnum):
    OPEN = 0
    NEXT = 1
    END = 2
    CLOSE = 3


class Work(NamedTuple):
    """Time outside loaders. The device starts on it `lead` seconds in; if it `syncs`, the host then waits for that."""

    useful: float
    other: float
    lead: float
    device: float
    syncs: bool


class Action(NamedTuple):
    call: int
    loader: int
    epoch: int
    then: tuple[Work, ...]


@dataclass(frozen=True, eq=False)
class LoaderCalls(Intervals):
    call: Codes  # Call
    loader: Integers
    epoch: Integers
    row: Integers  # in that loader's table for the call
    lost: Floats
    paused: Floats
    until: Floats  # when the next one began


@dataclass(frozen=True, eq=False)
class Stretch:
    before: tuple[Work, ...]
    actions: list[Action]
    calls: LoaderCalls  # one row an action
    lead_in: int  # actions whose time does not count
    weight: float  # how many like it the run had


def stretches_of(rank: Rank, loaders: list[Loader]) -> list[Stretch]:
    calls = LoaderCalls.join(_calls_of(loader, number) for number, loader in enumerate(loaders))
    calls = calls.replace(start=calls.start.clip(rank.start, rank.end))
    calls = calls.sorted_by(calls.start)
    until = np.append(calls.start[1:], rank.end)[: len(calls)]
    calls = calls.replace(end=calls.end.clip(calls.start, rank.end), until=until)
    if len(calls) <= MAX_CALLS:
        return [_stretch(rank, calls, rank.start, 0, 1.0)]
    stretches = []
    for first, weight in _sample(calls):
        begin = max(0, first - LEAD_IN_CALLS)
        rows = calls[begin : first + STRETCH_CALLS]
        stretches.append(_stretch(rank, rows, rows.start[0] if first else rank.start, first - begin, weight))
    return stretches


def _calls_of(loader: Loader, number: int) -> LoaderCalls:
    def calls(call: Array | int, epoch: Array, rows: Charged) -> LoaderCalls:
        kinds, loaders, row = np.full(len(rows), call, np.uint8), np.full(len(rows), number), np.arange(len(rows))
        own = LoaderCalls(rows.start, rows.end, kinds, loaders, epoch, row, rows.lost, rows.paused, until=rows.end)
        return own[rows.is_outermost]

    epochs, waits, teardowns = loader.epochs, loader.next_calls, loader.teardowns
    each = np.arange(len(epochs))
    # An iterator that had no workers to end was dropped unseen; one with workers would have to end them.
    is_dropped = ~epochs.ran_out & ~np.isin(each, teardowns.epoch) & (each < len(epochs) - 1)
    drops = Charged.of(start=epochs.last_call, end=epochs.last_call, is_outermost=is_dropped)
    return LoaderCalls.join(
        [
            calls(Call.OPEN, each, epochs),
            calls(np.where(waits.outcome == Outcome.END, Call.END, Call.NEXT), waits.epoch, waits),
            calls(Call.CLOSE, teardowns.epoch, teardowns),
            calls(Call.CLOSE, each, drops),
        ]
    )


def _sample(calls: LoaderCalls) -> list[tuple[int, float]]:
    """Each stretch's first call and weight. Its chance follows its duration, so that rare long stalls are kept."""
    firsts = np.arange(0, len(calls), STRETCH_CALLS)
    seconds = np.add.reduceat(calls.until - calls.start, firsts).clip(min=1e-9)
    has_boundary = np.add.reduceat(calls.call != Call.NEXT, firsts) > 0
    order = np.lexsort((np.add.reduceat(calls.lost, firsts) / seconds, has_boundary))
    count = MAX_CALLS // (STRETCH_CALLS + LEAD_IN_CALLS) + 1
    spacing = seconds.sum() / count
    drawn = order[np.searchsorted(np.cumsum(seconds[order]), (np.arange(count) + 0.5) * spacing)]
    chosen, times = np.unique(drawn, return_counts=True)
    return list(zip(firsts[chosen].tolist(), (times * spacing / seconds[chosen]).tolist(), strict=True))


def _stretch(rank: Rank, calls: LoaderCalls, start: float, lead_in: int, weight: float) -> Stretch:
    starts = np.append(start, calls.end)
    ends = np.maximum(starts, np.append(calls.start[:1] if len(calls) else rank.end, calls.until))
    before, *work = _work_between(rank, starts, ends, np.append(0, calls.paused))
    actions = list(map(Action, calls.call.tolist(), calls.loader.tolist(), calls.epoch.tolist(), work))
    return Stretch(before, actions, calls, lead_in, weight)


def _work_between(rank: Rank, start: Array, end: Array, paused: Array) -> list[tuple[Work, ...]]:
    """Each gap between loader calls, cut in two after its last sync. Waiting in collectives is left out."""
    first, last = np.searchsorted(rank.spans.start, [start[0], end[-1]], side="right")
    spans = rank.spans[max(0, first - 1) : last]
    edges = np.append(spans.start, spans.end[-1])
    is_useful, is_sync = is_among(spans.category, MODEL_CATEGORIES), spans.category == Category.sync

    if rank.device != "cpu" and last >= len(rank.spans):  # the loop ends with a wait for the device
        is_sync |= next_where(spans.category != Category.other) == len(spans)

    def time_in(share: Array, start: Array, end: Array) -> Array:
        so_far = np.append(0, np.cumsum((spans.end - spans.start) * share))
        return np.asarray(np.interp(end, edges, so_far) - np.interp(start, edges, so_far))

    def span_at(time: Array) -> Array:
        return (np.searchsorted(spans.start, time + SAME_INSTANT_S) - 1).clip(min=0)

    def device_free_at(time: Array) -> Array:
        span = span_at(time)
        return time.clip(min=spans.start[span] + spans.backlog[span])

    def work(start: Array, end: Array, syncs: Array, extra: Array) -> list[Work]:
        useful = time_in(is_useful, start, end)
        other = time_in(~is_useful & ~is_sync & (spans.category != Category.peers), start, end) + extra
        begins = take(spans.start, next_where(is_useful)[span_at(start)], np.inf).clip(start, end)
        in_collectives = time_in(
            ratio(spans.lost, spans.end - spans.start) * (spans.category == Category.peers), start, end
        )
        device = (device_free_at(end) - np.maximum(device_free_at(start), begins) - in_collectives).clip(min=0)
        device *= (useful > 0) & (rank.device != "cpu")
        return list(map(Work, *(column.tolist() for column in (useful, other, begins - start, device, syncs))))

    cut = take(spans.end, last_where(is_sync)[span_at(end - 2 * SAME_INSTANT_S)], -np.inf).clip(start, end)
    syncs, never = cut > start, np.zeros(len(cut), dtype=bool)
    pairs = zip(work(start, cut, syncs, never), work(cut, end, never, paused), strict=True)
    return [(head, rest) if head.syncs else (rest,) for head, rest in pairs]
