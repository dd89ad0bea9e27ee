"""What waiting costs in money. Each rank is taken to hold one GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass

from unstall.errors import UnstallError
from unstall.results.report import Report
from unstall.wording import counted


@dataclass(frozen=True)
class Cost:
    report: Report
    gpu_hour: float

    def __post_init__(self) -> None:
        if not 0 < self.gpu_hour < math.inf:
            raise UnstallError(f"The cost of a GPU-hour must be a number above zero, not {self.gpu_hour}.")

    def a_day(self, share: float) -> str:
        """Of losing this share of the loop all day."""
        return _dollars(share * 24 * self.report.ranks * self.gpu_hour)

    def __str__(self) -> str:
        share, ranks = self.report.waiting_share, self.report.ranks
        if share is None:
            return "What waiting costs is unknown."
        spent = _dollars(share * self.report.loop_s / 3600 * ranks * self.gpu_hour)
        basis = f"{spent} in this run, for {counted(ranks, 'GPU')} at {_dollars(self.gpu_hour)} an hour"
        return f"Waiting costs {self.a_day(share)} a day of training: {basis}."


def _dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.{0 if amount >= 100 else 2}f}"
