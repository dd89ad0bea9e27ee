"""A part of a run, chosen by step numbers."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.rank import Rank
from unstall.errors import UnstallError


@dataclass(frozen=True)
class StepRange:
    """Steps count from 1, and both ends are in the range."""

    first: int = 1
    last: int | None = None

    @staticmethod
    def parse(text: str) -> StepRange:
        found = re.fullmatch(r"([0-9]{0,12})(?:([-:])([0-9]{0,12}))?", text.strip())
        if found and (found[1] or found[3]):
            first, last = int(found[1] or 1), found[3] if found[2] else found[1]
            if 1 <= first <= int(last or first):
                return StepRange(first, int(last) if last else None)
        raise UnstallError(f"--steps takes a range of steps counted from 1, such as 100-200 or 100-, not {text!r}.")

    def check(self, job: Job) -> None:
        if self.first > max(1, steps := max(rank.step_count for rank in job.ranks)):
            raise UnstallError(f"The range begins at step {self.first:,}, but this run has only {steps:,}.")

    def rows(self, rank: Rank) -> range:
        return range(len(rank.steps))[self.first - 1 : self.last]

    def window(self, rank: Rank) -> tuple[float, float]:
        """On the rank's clock. It is empty for a rank that never got this far."""
        starts, rows = np.append(rank.steps.start, rank.end), self.rows(rank)
        return float(starts[rows.start]) if self.first > 1 else rank.start, float(starts[rows.stop])
