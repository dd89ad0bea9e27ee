"""What `tune` found."""

from __future__ import annotations

from unstall.experiments.tune.results import Trial, Tuning
from unstall.report import cells
from unstall.report.charts.figures import figure_of, hovering, labelled_rows, numbers
from unstall.report.document import (
    Chart,
    ChartGroup,
    Code,
    Document,
    Headline,
    Paragraph,
    Row,
    Section,
    Table,
    Tone,
)
from unstall.wording import figure, milliseconds, speedup

_TRIAL_HEADERS = ["", "workers", "prefetch", "persistent", "in order", "predicted", "timed", "speed-up"]
_COLUMNS = ("num_workers", "prefetch_factor", "persistent_workers", "in_order")


def tuning_document(tuning: Tuning) -> Document:
    return Document(
        Headline(_headline(tuning)),
        tuning.loader,
        summary=[] if tuning.keep else [Code(f"{tuning.code}", Tone.ADVICE, language="python")],
        notes=[Paragraph(" ".join(tuning.notes), Tone.DIM, "Note")] if tuning.notes else [],
        charts=lambda: [_trial_chart(tuning)],
        details=[
            Section(f"Time for one batch, with a simulated step of {milliseconds(tuning.step_ms)}", [_trials(tuning)])
        ],
        ends_with_verdict=True,
    )


def _headline(tuning: Tuning) -> str:
    real = tuning.real
    measured = speedup(real.speedup, real.low, real.high) if real and real.speedup else None
    if tuning.keep:
        gave = f" On real steps, {' '.join(real.change)} gave {measured}." if real and measured else ""
        return f"Keep what you have: no setting makes the {tuning.loader} loader clearly and safely faster.{gave}"
    if measured:
        return f"Measured {measured} on real steps, for the {tuning.loader} loader with:"
    return f"{tuning.speedup:.2f}x with a simulated step, for the {tuning.loader} loader with:"


def _role(trial: Trial, tuning: Tuning) -> str:
    return "now" if trial is tuning.trials[0] else "best" if trial.settings == tuning.best else ""


def _trials(tuning: Tuning) -> Table:
    rows: list[Row] = [
        (
            _role(trial, tuning),
            *(cells.setting(trial.settings.get(name)) for name in _COLUMNS),
            *map(cells.milliseconds, (trial.predicted_ms, trial.measured_ms)),
            cells.speedup(tuning.trials[0].measured_ms / trial.measured_ms),
        )
        for trial in tuning.trials
    ]
    return Table(_TRIAL_HEADERS, rows)


def _trial_chart(tuning: Tuning) -> ChartGroup:
    trials = sorted(tuning.trials, key=lambda trial: trial.measured_ms)
    roles = [_role(each, tuning) for each in trials]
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
    return ChartGroup("trials", "What was timed", "Batches a second, with a simulated step.", [Chart("", bars)])


def _described(trial: Trial) -> str:
    settings = trial.settings
    parts = [f"workers {settings['num_workers']}"]
    parts += [f"prefetch {settings['prefetch_factor']}"] if "prefetch_factor" in settings else []
    parts += ["persistent"] * bool(settings.get("persistent_workers"))
    parts += ["any order"] * (not settings.get("in_order", True))
    return ", ".join(parts)
