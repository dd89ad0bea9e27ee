"""How a job failed, if it did. Field names are keys of `report --json`."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.stacks import Line, where
from unstall.store import notes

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
    code = next((ending.code for ending in map(job.exit_of, job.trainers) if ending and ending.code), None)
    name = _SIGNALS.get(-code, f"signal {-code}") if code is not None and code < 0 else None
    crashes = [(note, each) for each in job.trainers if (note := each.log.last(notes.Crash))]
    if not crashes:
        return None if code is None else Failure(code, name)
    crash, trainer = min(crashes, key=lambda each: each[0].unix_time)  # the others fail because it has gone
    return Failure(
        code, name, crash.error, crash.message or None, where(trainer.stacks.stack(crash.stack)), trainer.rank
    )


def ended_programs(job: Job) -> list[str]:
    """Those that `--steps` or `--for` had to end."""
    return [name for log in job.recording.logs for note in log.notes(notes.Exit) for name in note.ended]
