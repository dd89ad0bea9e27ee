"""What `tune` is asked, and what it answers. Field names of `Tuning` are the keys of `tune --json`."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.experiments.harness.setups import NOISE, Settings, cost_of
from unstall.experiments.harness.step import Step
from unstall.experiments.trials import results as trying


@dataclass(frozen=True)
class Request:
    step: Step | None  # None: time a few real steps
    budget_s: float
    batches: int
    keep_order: bool


@dataclass(frozen=True)
class Trial:
    """Times are for one batch with its step, and with its share of the epoch's start and end."""

    settings: Settings
    predicted_ms: float | None
    measured_ms: float
    batches: int
    side_effects: list[str]


@dataclass(frozen=True)
class Tuning:
    loader: str
    step_ms: float
    trials: list[Trial]  # the first is what the script has
    best: Settings
    keep: bool  # what the script has is within noise of the best
    speedup: float  # with a simulated step, unless there is `real`
    predicted_speedup: float | None
    code: str
    notes: list[str]
    real: trying.Trial | None = None  # the winner on real steps, which then gives `speedup` and `keep`


def as_code(settings: Settings) -> str:
    arguments = [f"{name}={value}" for name, value in settings.items() if (name, value) != ("in_order", True)]
    return f"DataLoader(..., {', '.join(arguments)})"


def conclude(loader: str, step_ms: float, trials: list[Trial], notes: list[str]) -> Tuning:
    now, fastest = trials[0], min(trial.measured_ms for trial in trials)
    as_good = [trial for trial in trials if trial.measured_ms <= fastest * (1 + NOISE)]
    cheapest = min(as_good, key=lambda trial: cost_of(trial.settings))
    best = now if now in as_good else cheapest
    if cheapest.settings["num_workers"] < best.settings["num_workers"]:
        notes = [*notes, f"{as_code(cheapest.settings)} does as well with fewer processes."]
    predicted = now.predicted_ms / best.predicted_ms if now.predicted_ms and best.predicted_ms else None
    speedup, code = now.measured_ms / best.measured_ms, as_code(best.settings)
    return Tuning(
        loader, step_ms, trials, best.settings, best is now, speedup, predicted, code, best.side_effects + notes
    )
