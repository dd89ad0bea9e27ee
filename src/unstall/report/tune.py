"""What `tune` found, as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.experiments.tune.results import Trial, Tuning
from unstall.report.console import plain, table, unbroken
from unstall.wording import milliseconds

_TRIAL_HEADERS = ["", "workers", "prefetch", "persistent", "in order", "predicted", "measured", "speed-up"]
_COLUMNS = ("num_workers", "prefetch_factor", "persistent_workers", "in_order")


def _tuning_headline(tuning: Tuning) -> str:
    if tuning.keep:
        return f"Keep what you have: no setting makes the {tuning.loader} loader clearly faster."
    predicted = f" (predicted {tuning.predicted_speedup:.2f}x)" if tuning.predicted_speedup else ""
    return f"Measured {tuning.speedup:.2f}x{predicted} for the {tuning.loader} loader with:"


def role_of(trial: Trial, tuning: Tuning) -> str:
    return "now" if trial is tuning.trials[0] else "best" if trial.settings == tuning.best else ""


def _trial_rows(tuning: Tuning) -> list[list[str]]:
    now = tuning.trials[0]
    return [
        [
            role_of(trial, tuning),
            *(str(trial.settings.get(name, "-")) for name in _COLUMNS),
            milliseconds(trial.predicted_ms),
            milliseconds(trial.measured_ms),
            f"{now.measured_ms / trial.measured_ms:.2f}x",
        ]
        for trial in tuning.trials
    ]


def tuning_text(tuning: Tuning) -> Iterator[RenderableType]:
    yield plain(_tuning_headline(tuning), "bold")
    if not tuning.keep:
        yield unbroken(f"  {tuning.code}", "green")
    yield ""
    yield plain(f"Time for one batch, with a step of {milliseconds(tuning.step_ms)}")
    yield table(_TRIAL_HEADERS, _trial_rows(tuning))
    if tuning.notes:
        yield ""
        yield plain(f"Mind: {' '.join(tuning.notes)}", "dim")
