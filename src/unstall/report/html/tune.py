"""A tuning's page."""

from __future__ import annotations

from unstall.experiments.tune.results import Trial, Tuning
from unstall.report.blocks import Block, Grid, blocks_of
from unstall.report.html.figures import Chart, Section, figure_of, hovering, labelled_rows, numbers
from unstall.report.html.page import result_page
from unstall.report.tune import role_of, tuning_text
from unstall.wording import figure, milliseconds


def tuning_page(tuning: Tuning) -> str:
    first, *rest = blocks_of(tuning_text(tuning))
    table = next(at for at, part in enumerate(first.parts) if isinstance(part, Grid)) - 1  # with the line above it
    summary = [Block("", first.parts[:table])] if table else []
    details = [Block("Trials", first.parts[table:]), *rest]
    return result_page(first.title, tuning.loader, summary, [_trials(tuning)], details)


def _trials(tuning: Tuning) -> Section:
    trials = sorted(tuning.trials, key=lambda trial: trial.measured_ms)
    roles = [role_of(each, tuning) for each in trials]
    colours = [{"now": "--waiting", "best": "--accent", "": "--model"}[role] for role in roles]
    measured = {
        "x": numbers([1000 / trial.measured_ms for trial in trials]),
        "marker": {"color": colours},
        **hovering(
            [f"{figure(1000 / each.measured_ms)} batches/s, {milliseconds(each.measured_ms)} each" for each in trials]
        ),
    }
    predicted = {
        "x": [1000 / trial.predicted_ms if trial.predicted_ms else None for trial in trials],
        "y": list(range(len(trials))),
        "marker": {"symbol": "diamond-open", "size": 9, "color": "--ink"},
    }
    traces = [
        {"type": "bar", "orientation": "h", "showlegend": False, **measured},
        {"name": "predicted", "mode": "markers", "hoverinfo": "skip", "showlegend": True, **predicted},
    ]
    labels = [f"{role}{': ' * bool(role)}{_described(trial)}" for role, trial in zip(roles, trials, strict=True)]
    xaxis = {"title": {"text": "batches/s"}, "rangemode": "tozero"}
    bars = figure_of(traces, 100 + 28 * len(trials), xaxis=xaxis, yaxis=labelled_rows(labels), bargap=0.3)
    return Section("trials", "What was measured", "Batches a second, each with its step.", [Chart("", bars)])


def _described(trial: Trial) -> str:
    settings = trial.settings
    parts = [f"workers {settings['num_workers']}"]
    parts += [f"prefetch {settings['prefetch_factor']}"] if "prefetch_factor" in settings else []
    parts += ["persistent"] * bool(settings.get("persistent_workers"))
    parts += ["any order"] * (not settings.get("in_order", True))
    return ", ".join(parts)
