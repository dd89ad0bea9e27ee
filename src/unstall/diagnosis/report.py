"""A run's figures together with what they mean."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.summary import Summary, summarise


@dataclass(frozen=True)
class Report(Summary):
    pass


def make_report(job: Job) -> Report:
    return Report(**vars(summarise(job)))
