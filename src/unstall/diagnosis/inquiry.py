"""What every cause is given: one rank, and its lost time that no cause has claimed yet."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.ledger import segments_in
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Gain
from unstall.store.columns import Array, Columns


class Inquiry:
    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job = job
        self.trainer = trainer
        self.unclaimed: Array = trainer.timeline.lost.copy()  # for each segment of the timeline

    def claim(self, seconds: Array) -> Columns:
        """Take up to these seconds of each segment. Gives `start`, `end` and the `lost` taken, where there was any."""
        segments = np.flatnonzero(seconds > 0)
        return self.claim_in(segments, seconds[segments])

    def claim_in(self, segments: Array, seconds: Array) -> Columns:
        return self._claim(segments, np.minimum(seconds, self.unclaimed[segments]))

    def claim_bucket(self, *buckets: int) -> Columns:
        segments = segments_in(self.trainer.timeline, *buckets)
        return self._claim(segments, self.unclaimed[segments])

    def _claim(self, segments: Array, taken: Array) -> Columns:
        self.unclaimed[segments] -= taken
        timeline, rows = self.trainer.timeline, Columns(segment=segments, lost=taken).where(taken > 0)
        return Columns(start=timeline.start[rows.segment], end=timeline.end[rows.segment], lost=rows.lost)

    def gain_from_removing(self, seconds: float, least_share: float = 0.8) -> Gain:
        """For a fix that takes this time out of the loop; in practice some of it stays."""
        return Gain.from_saving(self.trainer.loop_s, seconds * (1 + least_share) / 2, seconds * least_share, seconds)
