"""What `try` answers. Field names are the keys of `try --json`."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from unstall.results.findings import Finding


class Outcome(str, enum.Enum):
    FASTER = "faster"
    SLOWER = "slower"
    NO_GAIN = "no_gain"
    UNCLEAR = "unclear"  # the budget ended first
    NOT_MEASURED = "not_measured"  # it failed, or changed nothing


class Data(str, enum.Enum):
    """How the samples compare, from the best to the worst."""

    SAME = "same"
    REORDERED = "reordered"
    REDRAWN = "redrawn"
    UNKNOWN = "unknown"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Trial:
    """A speed-up is the time for the same training work, before over after."""

    change: list[str]
    on_top_of: list[str]  # what had been kept, which both sides ran with
    outcome: Outcome
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    data: Data = Data.UNKNOWN
    data_reason: str | None = None  # None if the data was not checked, or is the same
    losses_match: bool | None = None  # known where the data is the same
    loss_difference: float | None = None  # the mean, as a share of the loss before
    is_kept: bool = False
    problem: str | None = None
    unit: str = "step"  # of work: "sample" where samples are known
    before_ms: list[float] = field(default_factory=list)  # for one unit, in each run
    after_ms: list[float] = field(default_factory=list)
    steps: int = 0  # that were timed in each run after
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Edit:
    """How to keep a part of a change."""

    change: list[str]
    text: str
    file: str | None = None
    line: int | None = None
    is_in_patch: bool = False


@dataclass(frozen=True)
class Attempt:
    command: list[str]
    speedup: float  # of all that was kept, together; 1 if that is nothing
    low: float
    high: float
    kept: list[str]
    trials: list[Trial]
    edits: list[Edit]
    patch: str | None  # the file that was written
    left: list[Finding]  # of the job with all that was kept
    loop_s: float  # of the run that those are from
    notes: list[str]
