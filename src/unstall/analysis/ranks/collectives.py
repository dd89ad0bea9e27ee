"""A rank's collectives, by the part of the step that called them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, is_among, last_where, max_by, take
from unstall.timeline.codes import Activity, Category
from unstall.timeline.table import Flags, Floats, Integers, Intervals


@dataclass(frozen=True, eq=False)
class Collectives(Intervals):
    lost: Floats
    step: Integers
    in_forward: Flags
    in_backward: Flags
    is_repeated: Flags  # in backward, and a later step's backward has one too before the optimizer runs

    def share(self, chosen: Flags) -> float:
        """Of the time lost."""
        return float(self.lost[chosen].sum() / max(self.lost.sum(), 1e-12))

    @property
    def steps_an_update(self) -> float:
        """Of the steps whose backward pass has a collective."""
        last = self.in_backward & ~self.is_repeated
        return len(np.unique(self.step[self.in_backward])) / max(1, len(np.unique(self.step[last])))


def collectives_of(rank: Rank) -> Collectives:
    spans, rows = rank.spans, spans_in(rank.spans, Category.peers)
    own = spans[rows]
    caller = take(spans.activity, last_where(spans.activity != Activity.COLLECTIVE)[rows], Activity.OTHER)
    in_forward, in_backward = is_among(caller, (Activity.FORWARD, Activity.COMPILED)), caller == Activity.BACKWARD
    updates = spans.start[spans.activity == Activity.UPDATE]
    step, update = count_before(rank.steps.time, own.start, or_at=True), count_before(updates, own.start)
    last_step = max_by(update[in_backward], step[in_backward], len(updates) + 1)[update]
    is_repeated = in_backward & (step < last_step) & (update < len(updates))
    return Collectives(own.start, own.end, own.lost, step, in_forward, in_backward, is_repeated)
