"""What the two processes of a profile tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    batches: int | None = None  # by default about 100
    warmup: int | None = None  # by default about 5
    step_ms: float | None = None
    seed: int | None = None
    describe: str | None = None


@dataclass
class LoopBatch:
    """One batch as the loop got it. Instants are seconds on the recording's clock."""

    asked: float = 0.0
    got: float = 0.0
    overhead: float = 0.0  # of the recorder, between those two
    done: float = 0.0  # with its description and its step
    samples: int | None = None  # None leaves these two to the recording
    nbytes: int | None = None
    tokens: int | None = None
    padding: int | None = None
    lengths: list[int] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)


@dataclass
class Measurement:
    pid: int
    name: str
    construction_s: float
    warmup: int
    batches: int  # asked for, after the warm-up
    received: list[LoopBatch] = field(default_factory=list)
    error: str | None = None
    has_helpers: bool = False  # other threads or processes, which may have been fetching batches
