"""What every cause is given: one rank, and its lost time that no cause has claimed yet."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import spans_in
from unstall.analysis.rank import Rank
from unstall.diagnosis.finding import Gain
from unstall.timeline.table import Array, Floats, Intervals


@dataclass(frozen=True, eq=False)
class Taken(Intervals):
    lost: Floats


class Inquiry:
    def __init__(self, job: Job, rank: Rank) -> None:
        self.job = job
        self.rank = rank
        self.unclaimed: Array = rank.spans.lost.copy()  # for each segment of the timeline

    def claim(self, seconds: Array) -> Taken:
        """Take up to these seconds of each segment. Gives `start`, `end` and the `lost` taken, where there was any."""
        spans = np.flatnonzero(seconds > 0)
        return self.claim_in(spans, seconds[spans])

    def claim_in(self, spans: Array, seconds: Array) -> Taken:
        return self._claim(spans, np.minimum(seconds, self.unclaimed[spans]))

    def claim_category(self, *categories: int) -> Taken:
        spans = spans_in(self.rank.spans, *categories)
        return self._claim(spans, self.unclaimed[spans])

    def _claim(self, spans: Array, taken: Array) -> Taken:
        self.unclaimed[spans] -= taken
        spans, taken = spans[taken > 0], taken[taken > 0]
        return Taken(self.rank.spans.start[spans], self.rank.spans.end[spans], taken)

    def gain_from_removing(self, seconds: float, least_share: float = 0.8) -> Gain:
        """For a fix that takes this time out of the loop; in practice some of it stays."""
        return Gain.from_saving(self.rank.loop_s, seconds * (1 + least_share) / 2, seconds * least_share, seconds)
