"""How step times and waits are spread."""

from __future__ import annotations

import math

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.statistics import Spread
from unstall.report.charts.figures import figure_of, hovering, numbers, paint
from unstall.report.document import Chart, ChartGroup
from unstall.report.sections.loop import whose_steps
from unstall.results.report import Report
from unstall.timeline.table import Array
from unstall.wording import counted, duration, milliseconds, percent

BINS = 48
SHORTEST_S = 1e-6


def distributions(job: Job, report: Report) -> ChartGroup:
    """Of the same steps as the report's own figures, which the captions give."""
    steps, lost = job.lead.steps.usual, np.concatenate([rank.steps.usual.lost for rank in job.detailed])
    of_steps, of_waits = (f", {ranks}" if ranks else "" for ranks in whose_steps(report))
    charts = [
        _histogram(f"Step time{of_steps}", steps.end - steps.start - steps.profiling, report.step_ms, "model"),
        _histogram(f"Lost in a step{of_waits}", lost, report.wait_ms, "waiting"),
    ]
    lead = "Both scales are logarithmic, so that a rare slow step shows beside the usual ones."
    return ChartGroup("distributions", "Steps and waits", lead, list(filter(None, charts)))


def _histogram(title: str, seconds: Array, spread: Spread | None, colour: str) -> Chart | None:
    powers = np.log10(seconds[seconds >= SHORTEST_S])
    if spread is None or not len(powers):
        return None
    low, high = powers.min() - 0.15, powers.max() + 0.15
    counts, edges = np.histogram(powers, BINS, (low, high))
    bins = np.flatnonzero(counts)
    hover = [
        f"<b>{counted(counts[n], 'step')}</b> ({percent(counts[n] / len(seconds))})<br>"
        f"{duration(10 ** edges[n])} to {duration(10 ** edges[n + 1])}"
        for n in bins.tolist()
    ]
    bars = {"x": numbers(edges[bins]), "y": counts[bins].tolist(), "offset": 0, "width": (high - low) / BINS * 0.9}
    multiples = (1,) if high - low > 2.5 else (1, 2, 5) if high - low > 0.8 else (1, 1.5, 2, 3, 5, 7)
    ticks = [each * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for each in multiples]
    labels = [
        f"{float(number):g} {unit}" for number, unit in (duration(tick).replace(",", "").split() for tick in ticks)
    ]
    figure = figure_of(
        [{"type": "bar", "marker": paint(colour), **bars, **hovering(hover)}],
        220,
        xaxis={"range": [low, high], "tickvals": numbers(np.log10(ticks)), "ticktext": labels},
        yaxis={"type": "log", "range": [-0.3, math.log10(counts.max()) + 0.2], "dtick": 1, "fixedrange": True}
        | {"title": {"text": "steps"}},
    )
    median, p99, longest = map(milliseconds, (spread.p50, spread.p99, spread.max))
    zeros = f" Nothing in {percent(1 - len(powers) / len(seconds))} of them." if len(powers) < len(seconds) else ""
    return Chart(title, figure, f"Median {median}, p99 {p99}, longest {longest}.{zeros}")
