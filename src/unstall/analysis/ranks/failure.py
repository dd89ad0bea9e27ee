"""How a job failed, if it did. Field names are keys of `report --json`."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.timeline.stacks import Line, where

_SIGNALS = {each.value: each.name for each in signal.Signals}


@dataclass(frozen=True)
class Failure:
    """The first exception that ended a rank; where none was seen, the command's signal or status."""

    exit_code: int | None  # negative for a signal
    signal: str | None
    error: str | None = None  # the exception's class
    message: str | None = None
    where: Line | None = None
    rank: int | None = None


def find_failure(job: Job) -> Failure | None:
    code = next((rank.exit.code for rank in job.ranks if rank.exit and rank.exit.code), None)
    name = _SIGNALS.get(-code, f"signal {-code}") if code is not None and code < 0 else None
    crashes = [(rank.process.crash, rank) for rank in job.ranks if rank.process.crash]
    if not crashes:
        return None if code is None else Failure(code, name)
    crash, rank = min(crashes, key=lambda each: each[0].unix_time)  # the others fail because it has gone
    return Failure(code, name, crash.error, crash.message or None, where(crash.stack), rank.number)


def ended_programs(job: Job) -> list[str]:
    """Those that `--steps` or `--for` had to end."""
    return [name for process in job.processes if process.exit for name in process.exit.ended]
