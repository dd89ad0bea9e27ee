"""A rank's time from each optimizer update to the next, which is where ranks wait for each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.loop.idle import Spans
from unstall.analysis.loop.steps import Steps
from unstall.timeline.arrays import count_before, stretches, sum_by, sums_between
from unstall.timeline.codes import Activity, Category
from unstall.timeline.table import Array, Floats, Intervals, Table


@dataclass(frozen=True, eq=False)
class UpdateTimes(Table):
    """A row for each update, and one for what follows the last. Every rank keeps these, hence single precision."""

    waiting: NDArray[np.float32]  # seconds in collectives
    lost: NDArray[np.float32]  # to anything else
    busy: NDArray[np.float32]
    evaluating: NDArray[np.float32]  # the part of `busy` in steps that do not train, if others do
    nbytes: NDArray[np.float32]  # of the batches that it used


def update_times(spans: Spans, steps: Steps, loaders: Sequence[Loader]) -> UpdateTimes:
    ends, collectives = update_ends(spans, steps), spans[spans_in(spans, Category.peers)]
    waiting, lost = by_update(collectives, collectives.lost, ends), by_update(spans, spans.lost, ends)
    update, nbytes = np.append(count_before(ends, steps.time), -1), np.zeros(len(ends))
    for loader in loaders:
        nbytes += sum_by(update[loader.delivered.step], loader.delivered_counts("nbytes").clip(min=0), len(ends))
    is_aside = steps.is_eval & ~steps.is_eval.all()
    evaluating = sum_by(update[:-1][is_aside], (steps.seconds - steps.lost)[is_aside], len(ends))
    columns = waiting, lost - waiting, np.diff(ends, prepend=spans.start[0]) - lost, evaluating, nbytes
    return UpdateTimes(*(column.astype(np.float32) for column in columns))


def update_ends(spans: Spans, steps: Steps) -> Floats:
    """The end of each step with an update, or of every step if none has one; and then the loop's end."""
    updates = np.flatnonzero(spans.activity == Activity.UPDATE)
    step = count_before(steps.end, spans.start[updates], or_at=True)
    step = step[stretches(step)[0]]
    return np.append(steps.end[step[step < len(steps)]] if len(updates) else steps.end, spans.end[-1])


def by_update(spans: Intervals, seconds: Array, ends: Array) -> Floats:
    return sums_between(seconds, np.maximum.accumulate(np.append(0, count_before(spans.start, ends))))
