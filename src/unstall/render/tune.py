"""What `tune` found, as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.experiments.tune.results import Tuning
from unstall.render.console import indented, plain, table, unbroken
from unstall.wording import milliseconds

TRIAL_HEADERS = ["", "workers", "prefetch", "persistent", "in order", "predicted", "measured", "speed-up"]
_COLUMNS = ("num_workers", "prefetch_factor", "persistent_workers", "in_order")


def tuning_headline(tuning: Tuning) -> str:
    if tuning.keep:
        return f"Keep what you have: no setting makes the {tuning.loader} loader clearly faster."
    predicted = f" (predicted {tuning.predicted_speedup:.2f}x)" if tuning.predicted_speedup else ""
    return f"Measured {tuning.speedup:.2f}x{predicted} for the {tuning.loader} loader with:"


def trial_rows(tuning: Tuning) -> list[list[str]]:
    now = tuning.trials[0]
    return [
        [
            "now" if trial is now else "best" if trial.settings == tuning.best else "",
            *(str(trial.settings.get(name, "-")) for name in _COLUMNS),
            milliseconds(trial.predicted_ms),
            milliseconds(trial.measured_ms),
            f"{now.measured_ms / trial.measured_ms:.2f}x",
        ]
        for trial in tuning.trials
    ]


def tuning_text(tuning: Tuning) -> Iterator[RenderableType]:
    yield plain(tuning_headline(tuning), "bold")
    if not tuning.keep:
        yield unbroken(f"  {tuning.code}", "green")
    yield ""
    yield plain(f"Time for one batch, with a step of {milliseconds(tuning.step_ms)}")
    yield table(TRIAL_HEADERS, trial_rows(tuning))
    if tuning.notes:
        yield ""
        yield indented(f"Mind: {' '.join(tuning.notes)}", 0, "dim")
