"""Sets ranks side by side. They are matched by optimizer update and compared by durations, so no clock is trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.updates import by_update, update_ends
from unstall.analysis.rank import Rank, RankOverview
from unstall.timeline.table import Array, Floats, Integers

# Below this share of the differences in lost time, waits in collectives were not seen, as on an untimed stream.
_SEEN_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class SyncIntervals:
    """From one update to the next. Each table has a row for each rank and a column for each interval."""

    ranks: Sequence[RankOverview]
    waiting: Array  # seconds in collectives
    lost: Array  # to anything else
    busy: Array
    last: Integers  # for each interval, the row that the others waited for

    def of_spans(self, rank: Rank, seconds: Array) -> Floats:
        """The sum in each interval of a figure for each span of that rank."""
        sums = by_update(rank.spans, seconds, update_ends(rank.spans, rank.steps))
        return _cut(sums, {len(each.update_times or ()) for each in self.ranks})

    def at_last(self, table: Array) -> Array:
        return table[self.last, np.arange(len(self.last))]

    def training(self) -> Array:
        """`busy` without evaluation."""
        return np.asarray(self.busy - _table(self.ranks, "evaluating"))

    def batch_bytes(self) -> Array:
        return _table(self.ranks, "nbytes")

    @property
    def communication_s(self) -> float:
        """What even the last rank to arrive waited."""
        return float(self.waiting.min(axis=0).sum())


def intervals_of(ranks: Sequence[RankOverview]) -> SyncIntervals:
    """For two ranks or more."""
    waiting, lost, busy = (_table(ranks, name) for name in ("waiting", "lost", "busy"))
    if any(rank.placement.in_group for rank in ranks):
        is_seen = np.ptp(waiting, axis=0) > _SEEN_SHARE * np.ptp(lost, axis=0)
        last = np.where(is_seen, waiting.argmin(axis=0), lost.argmax(axis=0))
    else:  # they do not wait for each other, and the job ends with its slowest
        last = np.full(busy.shape[1], np.argmax([rank.loop_s for rank in ranks]))
    return SyncIntervals(ranks, waiting, lost, busy, last)


def _table(ranks: Sequence[RankOverview], name: str) -> Array:
    columns = [getattr(rank.update_times, name) for rank in ranks]
    lengths = set(map(len, columns))
    return np.array([_cut(column, lengths) for column in columns])


def _cut(column: Array, lengths: set[int]) -> Array:
    """What follows the last update is an interval too, unless some ranks trained on without the others."""
    if len(lengths) == 1:
        return column
    return column[: min(lengths) - 1] if min(lengths) > 1 else column.sum(keepdims=True)
