"""One process of a job. Instants are seconds on its host's monotonic clock."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unstall.timeline import facts
from unstall.timeline.stacks import Stack


@dataclass(frozen=True)
class Exit:
    """How a launcher's command ended."""

    code: int  # negative for a signal
    time: float
    ended: Sequence[str] = ()  # the programs that a limit had to end


@dataclass(frozen=True)
class Crash:
    """An exception ended the script."""

    error: str  # its class
    message: str
    stack: Stack
    unix_time: float


@dataclass(frozen=True)
class Position:
    """Where a process stood at `time`, having made no progress `since`."""

    time: float
    since: float
    is_stalled: bool  # for much longer than this job is used to
    activity: int
    stage: int
    stack: Stack
    blocked_on: str | None  # the kind of a Blocker
    other_threads: Sequence[Stack]


@dataclass(frozen=True)
class SpanTotal:
    """Of one name given to `unstall.span`."""

    calls: int
    total_s: float
    own_s: float


@dataclass(frozen=True, eq=False)
class Process:
    """It holds no table, so it is small enough to keep for every process of a large job."""

    host: str = ""
    pid: int = 0
    is_worker: bool = False
    started: float = 0.0
    last_heard: float = 0.0  # when it was last known to be alive
    ended: bool = True  # its record is complete
    booted: float = 0.0  # the Unix time at which its clock read zero
    python: str = ""
    torch: str | None = None
    affinity: Sequence[int] = ()
    environment: facts.Environment | None = None
    switched: Sequence[facts.Switched] = ()
    # Of a launcher or monitor.
    machine: facts.Machine | None = None
    launch: facts.Launch | None = None
    exit: Exit | None = None
    # How it ended, or where it stands.
    stopped: str | None = None  # why it was ended early, as asked
    crash: Crash | None = None
    position: Position | None = None
    fetches: int = 0
    # What it measured on request.
    asked: facts.Asked | None = None
    traces: Sequence[facts.Trace] = ()
    operators: Sequence[facts.Operator] = ()
    has_own_profiler: bool = False
    span_totals: Mapping[str, SpanTotal] = field(default_factory=dict)
    counts: Mapping[str, float] = field(default_factory=dict)
    reads_from: Sequence[facts.ReadsFrom] = ()
    # Of the record itself.
    problems: Sequence[facts.Problem] = ()
    dropped_records: int = 0
    recorded_bytes: int = 0
