"""The trainer's side of a recording as a list of things to do, cut to a size that replays quickly."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unstall.analysis.arrays import is_among, last_where, next_where, ratio, take
from unstall.analysis.ledger import USEFUL, Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import Outcome

# A longer run is replayed as samples: stretches of calls, each after a lead-in that fills the pipelines.
MAX_CALLS = 2400
STRETCH_CALLS = 128
LEAD_IN_CALLS = 48
_SAME_INSTANT_S = 1e-7


class Call(enum.IntEnum):
    OPEN = 0
    PULL = 1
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
class Stretch:
    before: tuple[Work, ...]
    actions: list[Action]
    calls: Columns  # one row an action
    lead_in: int  # actions whose time does not count
    weight: float  # how many like it the run had


def stretches_of(trainer: Trainer, loaders: list[Loader]) -> list[Stretch]:
    calls = Columns.join([_calls_of(loader, number) for number, loader in enumerate(loaders)] or [_NO_CALLS])
    calls = calls.replace(start=calls.start.clip(trainer.start, trainer.end)).sorted_by("start")
    calls = calls.replace(
        end=calls.end.clip(calls.start, trainer.end), until=np.append(calls.start[1:], trainer.end)[: len(calls)]
    )
    if len(calls) <= MAX_CALLS:
        return [_stretch(trainer, calls, trainer.start, 0, 1.0)]
    stretches = []
    for first, weight in _sample(calls):
        begin = max(0, first - LEAD_IN_CALLS)
        rows = calls[begin : first + STRETCH_CALLS]
        stretches.append(_stretch(trainer, rows, rows.start[0] if first else trainer.start, first - begin, weight))
    return stretches


def _calls(call: Array, loader: int, epoch: Array, rows: Columns) -> Columns:
    return Columns(
        call=call,
        loader=np.full(len(rows), loader),
        epoch=epoch,
        row=np.arange(len(rows)),
        start=rows.start,
        end=rows.end,
        lost=rows.lost,
        paused=rows.paused,
    )[rows.is_outermost]


_NO_CALLS = Columns(**dict.fromkeys(("call", "loader", "epoch", "row", "start", "end", "paused"), np.zeros(0, int)))


def _calls_of(loader: Loader, number: int) -> Columns:
    epochs, pulls, teardowns = loader.epochs, loader.pulls, loader.teardowns
    each = np.arange(len(epochs))
    # An iterator that had no workers to end was dropped unseen; one with workers would have to end them.
    is_dropped = ~epochs.ran_out & ~np.isin(each, teardowns.epoch) & (each < len(epochs) - 1)
    nothing = np.zeros(len(epochs))
    drops = Columns(start=epochs.last_pull, end=epochs.last_pull, lost=nothing, paused=nothing, is_outermost=is_dropped)
    return Columns.join(
        [
            _calls(np.full(len(epochs), Call.OPEN), number, each, epochs),
            _calls(np.where(pulls.outcome == Outcome.END, Call.END, Call.PULL), number, pulls.epoch, pulls),
            _calls(np.full(len(teardowns), Call.CLOSE), number, teardowns.epoch, teardowns),
            _calls(np.full(len(epochs), Call.CLOSE), number, each, drops),
        ]
    )


def _sample(calls: Columns) -> list[tuple[int, float]]:
    """Each stretch's first call and weight. Its chance follows its duration, so that rare long stalls are kept."""
    firsts = np.arange(0, len(calls), STRETCH_CALLS)
    seconds = np.add.reduceat(calls.until - calls.start, firsts).clip(min=1e-9)
    has_boundary = np.add.reduceat(calls.call != Call.PULL, firsts) > 0
    order = np.lexsort((np.add.reduceat(calls.lost, firsts) / seconds, has_boundary))
    count = MAX_CALLS // (STRETCH_CALLS + LEAD_IN_CALLS) + 1
    spacing = seconds.sum() / count
    drawn = order[np.searchsorted(np.cumsum(seconds[order]), (np.arange(count) + 0.5) * spacing)]
    chosen, times = np.unique(drawn, return_counts=True)
    return list(zip(firsts[chosen].tolist(), (times * spacing / seconds[chosen]).tolist(), strict=True))


def _stretch(trainer: Trainer, calls: Columns, start: float, lead_in: int, weight: float) -> Stretch:
    starts = np.append(start, calls.end)
    ends = np.maximum(starts, np.append(calls.start[:1] if len(calls) else trainer.end, calls.until))
    before, *work = _work_between(trainer, starts, ends, np.append(0, calls.paused))
    actions = list(map(Action, calls.call.tolist(), calls.loader.tolist(), calls.epoch.tolist(), work))
    return Stretch(before, actions, calls, lead_in, weight)


def _work_between(trainer: Trainer, start: Array, end: Array, paused: Array) -> list[tuple[Work, ...]]:
    """Each gap between loader calls, cut in two after its last sync. Waiting for peers is left out."""
    first, last = np.searchsorted(trainer.timeline.start, [start[0], end[-1]], side="right")
    timeline = trainer.timeline[max(0, first - 1) : last]
    edges = np.append(timeline.start, timeline.end[-1])
    is_useful, is_sync = is_among(timeline.bucket, USEFUL), timeline.bucket == Bucket.sync

    if trainer.device != "cpu" and last >= len(trainer.timeline):  # the loop ends with a wait for the device
        is_sync |= next_where(timeline.bucket != Bucket.other) == len(timeline)

    def time_in(share: Array, start: Array, end: Array) -> Array:
        so_far = np.append(0, np.cumsum((timeline.end - timeline.start) * share))
        return np.asarray(np.interp(end, edges, so_far) - np.interp(start, edges, so_far))

    def segment_at(time: Array) -> Array:
        return (np.searchsorted(timeline.start, time + _SAME_INSTANT_S) - 1).clip(min=0)

    def device_free_at(time: Array) -> Array:
        segment = segment_at(time)
        return time.clip(min=timeline.start[segment] + timeline.backlog[segment])

    def work(start: Array, end: Array, syncs: Array, extra: Array) -> list[Work]:
        useful = time_in(is_useful, start, end)
        other = time_in(~is_useful & ~is_sync & (timeline.bucket != Bucket.peers), start, end) + extra
        begins = take(timeline.start, next_where(is_useful)[segment_at(start)], np.inf).clip(start, end)
        for_peers = time_in(
            ratio(timeline.lost, timeline.end - timeline.start) * (timeline.bucket == Bucket.peers), start, end
        )
        device = (device_free_at(end) - np.maximum(device_free_at(start), begins) - for_peers).clip(min=0)
        device *= (useful > 0) & (trainer.device != "cpu")
        return list(map(Work, *(column.tolist() for column in (useful, other, begins - start, device, syncs))))

    cut = take(timeline.end, last_where(is_sync)[segment_at(end - 2 * _SAME_INSTANT_S)], -np.inf).clip(start, end)
    syncs, never = cut > start, np.zeros(len(cut), dtype=bool)
    pairs = zip(work(start, cut, syncs, never), work(cut, end, never, paused), strict=True)
    return [(head, rest) if head.syncs else (rest,) for head, rest in pairs]
