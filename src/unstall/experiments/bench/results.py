"""What a bench is asked, and what it finds. Field names are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field

from unstall.analysis.statistics import Distribution

KEEPS_UP = 0.9
"""The utilisation from which a mode keeps up: below it, the wait would be a finding."""

FIXED_MODES = ("eager", "lazy", "prefetch2", "prefetch4", "cached_first", "cached_later")


def split_mode(name: str) -> tuple[str, int]:
    """`workers4` is of the kind `workers`, with the number 4. A name with no number has 0."""
    kind = name.rstrip("0123456789")
    return kind, int(name.removeprefix(kind) or 0)


@dataclass(frozen=True)
class Request:
    step_ms: tuple[float, ...] = (10.0,)
    epochs: int = 2
    warmup: int = 5
    """Batches, taken in a pass of their own before the timed epochs."""
    batches: int | None = None
    """At most this many in an epoch. By default all of the built-in workload's, and 50 of a target's."""
    modes: tuple[str, ...] = ()
    """By default, all."""
    skip_ray: bool = False
    folder: str | None = None


@dataclass(frozen=True)
class AudioSettings:
    samples: int = 512
    batch_size: int = 16
    features: int = 80
    frames: int = 300


@dataclass(frozen=True)
class Timing:
    """One mode at one step time. Warm-up is in none of it."""

    step_ms: float
    batches: int
    samples: int
    wall_s: float
    utilization: float
    """The simulated device's busy time over `wall_s`. A late wake-up, as when the GIL is held, is idle time."""
    samples_per_s: float
    fetch: Distribution
    """Milliseconds from the end of one step to the next batch, starts and ends of epochs included."""
    step: Distribution


@dataclass(frozen=True)
class Mode:
    name: str
    status: str = "ok"
    """ok, skipped (it cannot apply) or failed."""
    reason: str | None = None
    timings: list[Timing] = field(default_factory=list)
    """One for each step time, if the status is ok."""
    setup_s: float | None = None
    """Until its first batch."""
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    same_data: bool | None = None
    data_note: str | None = None
    """Why `same_data` is not true."""


@dataclass(frozen=True)
class Data:
    """The data that every mode delivers."""

    name: str
    map_style: bool
    batches: int | None
    """In an epoch of the bench."""
    samples: int | None
    cut_short: bool
    full_batches: int | None
    """In an epoch of the target."""
    full_bytes: int | None
    """Of the target's whole dataset, decoded; an estimate."""
    repeatable: bool | None
    """Whether two passes give the same batches."""
    first_pass_slowdown: float | None


@dataclass(frozen=True)
class Budget:
    """How decoding compares with the step that could hide it."""

    budget_ms: float
    decode_ms: float | None
    budget_per_sample_ms: float | None
    decode_per_sample_ms: float | None
    decoders_needed: int | None


@dataclass(frozen=True)
class Advice:
    step_ms: float
    budget: Budget
    mode: str | None
    keeps_up: bool
    utilization: float | None
    speedup_over_lazy: float | None
    code: str | None


@dataclass(frozen=True)
class BenchResult:
    request: Request
    data: Data
    cores: int
    modes: list[Mode]
    advice: list[Advice]
    """One for each step time."""

    def slowdown(self, mode: Mode, step: int) -> float | None:
        """Against eager, at the step time in that position."""
        eager = next((other for other in self.modes if other.name == "eager" and other.timings), None)
        if eager is None or not mode.timings:
            return None
        return eager.timings[step].samples_per_s / mode.timings[step].samples_per_s

    def keeps_up_from_ms(self, mode: Mode) -> float | None:
        """The shortest step at which it keeps up, and at every longer one too."""
        shortest = None
        for timing in sorted(mode.timings, key=lambda each: -each.step_ms):
            if timing.utilization < KEEPS_UP:
                break
            shortest = timing.step_ms
        return shortest
