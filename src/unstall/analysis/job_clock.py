"""One time axis for a whole job, although each host has its own monotonic clock."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.store.reader import ProcessLog


class JobClock:
    """Seconds since the first rank began its loop. Hosts are aligned as well as their wall clocks were."""

    def __init__(self, job: Job) -> None:
        self._booted: dict[str, float] = {}
        for log in sorted(job.recording.logs, key=lambda log: log.origin):
            self._booted.setdefault(log.process.host, log.process.unix_time - log.origin)
        first = min(job.trainers, key=lambda trainer: self._booted[trainer.log.process.host] + trainer.start)
        self._first_booted, self._first_start = self._booted[first.log.process.host], first.start
        self.unix_start = self._first_booted + first.start
        self.length = max(trainer.end - self.zero(trainer.log) for trainer in job.trainers)

    def zero(self, log: ProcessLog) -> float:
        """The axis's start, on this process's clock."""
        return self._first_booted - self._booted[log.process.host] + self._first_start
