"""One time axis for a whole job, although each host has its own monotonic clock."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.trainer import Trainer
from unstall.store.reader import ProcessLog


class JobClock:
    """Seconds since the first rank began its loop."""

    def __init__(self, job: Job) -> None:
        first = job.trainers[0]
        self._ahead: dict[str, float] = {}  # of the first rank's host
        for trainer in job.trainers:
            if trainer.log.process.host not in self._ahead:
                self._ahead[trainer.log.process.host] = _clock_ahead(trainer, first)
        self._start = min(trainer.start - self._ahead[trainer.log.process.host] for trainer in job.trainers)
        self.unix_start = _booted(first.log) + self._start
        self.length = max(trainer.end - self.zero(trainer.log) for trainer in job.trainers)

    def zero(self, log: ProcessLog) -> float:
        """The axis's start, on the clock of a trainer or one of its workers."""
        return self._start + self._ahead[log.process.host]


def _clock_ahead(trainer: Trainer, of: Trainer) -> float:
    """Ranks of a group end their steps together, which is surer than their hosts' wall clocks."""
    shared = min(len(trainer.steps), len(of.steps))
    if shared and trainer.is_in_group:
        return float(np.median(trainer.steps.end[:shared] - of.steps.end[:shared]))
    return _booted(of.log) - _booted(trainer.log)


def _booted(log: ProcessLog) -> float:
    return log.process.unix_time - log.origin
