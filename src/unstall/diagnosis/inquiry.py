"""What every cause is given: one rank, and its lost time that no cause has claimed yet."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Gain
from unstall.store.columns import Array, Columns


class Inquiry:
    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job = job
        self.trainer = trainer
        self.unclaimed: Array = trainer.timeline.lost.copy()  # for each segment of the timeline

    def claim(self, seconds: Array) -> Columns:
        """Take up to these seconds of each segment. Gives the segments that had any, with what was taken as `lost`."""
        taken = seconds.clip(0, self.unclaimed)
        self.unclaimed -= taken
        return self.trainer.timeline.replace(lost=taken)[taken > 0]

    def claim_bucket(self, bucket: int) -> Columns:
        return self.claim(self.unclaimed * (self.trainer.timeline.bucket == bucket))

    def gain_from_removing(self, seconds: float, least_share: float = 0.8) -> Gain:
        """For a fix that takes this time out of the loop; in practice some of it stays."""
        return Gain.from_saving(self.trainer.loop_s, seconds * (1 + least_share) / 2, seconds * least_share, seconds)
