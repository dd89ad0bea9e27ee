"""Sets ranks side by side. They are matched by optimizer update and compared by durations, so no clock is trusted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import count_before, stretches, sums_between
from unstall.analysis.ledger import Bucket, segments_in
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.timeline.codes import Activity

# Below this share of the differences in lost time, waits for peers were not seen, as on a stream that is not timed.
_SEEN_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Rounds:
    """A round runs from one update to the next. Tables have a row for each trainer and a column for each round."""

    trainers: list[Trainer]
    ends: list[Array]  # on each trainer's own clock
    peers: Array  # seconds waiting for other ranks
    lost: Array  # to anything else
    busy: Array
    last: Array  # for each round, the row that the others waited for

    def row_of(self, trainer: Trainer) -> int:
        return self.trainers.index(trainer)

    def by_round(self, row: int, seconds: Array) -> Array:
        """From a figure for each segment of that trainer's timeline."""
        return _by_round(self.trainers[row].timeline, self.ends[row], seconds)

    def at_last(self, table: Array) -> Array:
        return table[self.last, np.arange(len(self.last))]

    @property
    def communication_s(self) -> float:
        """What even the last rank to arrive waited."""
        return float(self.peers.min(axis=0).sum())


def rounds_of(trainers: list[Trainer]) -> Rounds:
    ends = [_update_ends(trainer) for trainer in trainers]
    count, are_alike = min(map(len, ends)), len(set(map(len, ends))) == 1
    # What follows the last update is a round too, unless some ranks trained on without the others.
    ends = [
        np.append(own[:count], [trainer.end] * (are_alike or not count))
        for own, trainer in zip(ends, trainers, strict=True)
    ]
    peers, lost, busy = np.zeros((3, len(trainers), len(ends[0])), dtype=np.float32)
    for row, trainer in enumerate(trainers):
        timeline, waits = trainer.timeline, trainer.timeline[segments_in(trainer.timeline, Bucket.peers)]
        peers[row] = _by_round(waits, ends[row], waits.lost)
        lost[row] = _by_round(timeline, ends[row], timeline.lost) - peers[row]
        busy[row] = np.diff(ends[row], prepend=trainer.start) - lost[row] - peers[row]
    if any(trainer.is_in_group for trainer in trainers):
        is_seen = np.ptp(peers, axis=0) > _SEEN_SHARE * np.ptp(lost, axis=0)
        last = np.where(is_seen, peers.argmin(axis=0), lost.argmax(axis=0))
    else:  # they do not wait for each other, and the job ends with its slowest
        last = np.full(len(ends[0]), np.argmax([trainer.loop_s for trainer in trainers]))
    return Rounds(trainers, ends, peers, lost, busy, last)


def _update_ends(trainer: Trainer) -> Array:
    timeline, steps = trainer.timeline, trainer.steps
    updates = np.flatnonzero(timeline.activity == Activity.UPDATE)
    step = count_before(steps.end, timeline.start[updates], or_at=True)
    step = step[stretches(step)[0]]
    return steps.end[step[step < len(steps)]] if len(updates) else steps.end


def _by_round(segments: Columns, ends: Array, seconds: Array) -> Array:
    return sums_between(seconds, np.maximum.accumulate(np.append(0, count_before(segments.start, ends))))
