"""A job that has stopped getting on."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.ranks.hang import ProcessState, hung_for, process_states
from unstall.diagnosis.hazards.hang import explanations
from unstall.messages import message
from unstall.results.findings import Hazard
from unstall.results.wording import say


@dataclass(frozen=True)
class Hang:
    stalled_s: float
    likely_cause: str
    fix: str
    ranks: list[int]  # at fault
    processes: list[ProcessState]

    def as_hazard(self) -> Hazard:
        title = say(message("hang.title", seconds=self.stalled_s))
        return Hazard("hang", title, [self.likely_cause], self.fix, ranks=self.ranks)


def find_hang(job: Job) -> Hang | None:
    if (stalled_s := hung_for(job)) is None:
        return None
    processes = process_states(job)
    cause, fix, ranks = next(explanations(job, processes))
    return Hang(stalled_s, say(cause), say(fix), list(ranks), processes)
