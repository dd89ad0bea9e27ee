"""A bench's page."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from unstall.report.bench import bench_text
from unstall.report.blocks import Paragraph, blocks_of
from unstall.report.html.figures import DASHES, Chart, Section, figure_of, hovering, numbers, stacked_rows, text
from unstall.report.html.page import result_page
from unstall.wording import figure, percent

if TYPE_CHECKING:
    from unstall.experiments.bench.results import BenchResult, Mode

_COLOURS = 5


def bench_page(result: BenchResult) -> str:
    blocks = blocks_of(bench_text(result))
    measured = [mode for mode in result.modes if mode.timings]
    advice = result.advice[0] if measured else None
    if advice is None or advice.mode is None:
        title = "No mode can be recommended"
    else:
        title = f"Use {advice.mode}: {percent(advice.utilization)} utilisation with a {advice.step_ms:g} ms step"
    if advice is not None and advice.code:
        blocks[0].parts.append(Paragraph(advice.code, "", is_code=True))
    sections = [_race(result, measured), _sweep(result, measured)] if measured else []
    return result_page(title, result.data.name, blocks[:1], sections, blocks[1:])


def _race(result: BenchResult, modes: list[Mode]) -> Section:
    charts = []
    for at, step_ms in enumerate(result.request.step_ms):
        timings = [mode.timings[at] for mode in modes]
        busy = np.array([timing.utilization for timing in timings])
        hover = [
            text(mode.name, f"{percent(each.utilization)} utilisation, {figure(each.samples_per_s)} samples/s")
            for mode, each in zip(modes, timings, strict=True)
        ]
        parts = [("working", "model", busy), ("waiting for data", "input", 1 - busy)]
        bars = stacked_rows([mode.name for mode in modes], parts, hover, tickformat=".0%", range=[0, 1])
        charts.append(Chart(f"{step_ms:g} ms step", bars))
    return Section("modes", "Modes", "How a simulated device spends its time with each one.", charts, has_tabs=True)


def _sweep(result: BenchResult, modes: list[Mode]) -> Section | None:
    order = np.argsort(result.request.step_ms).tolist()
    if len(order) < 2:
        return None
    traces = []
    for number, mode in enumerate(modes):
        busy = [mode.timings[at].utilization for at in order]
        line = {"color": f"--series-{number % _COLOURS + 1}", "dash": DASHES[number // _COLOURS % len(DASHES)]}
        hover = hovering([text(f"{mode.name}: {percent(each)}") for each in busy])
        traces.append({"name": text(mode.name), "mode": "lines+markers", "y": numbers(busy), "line": line, **hover})
    ticks = [f"{result.request.step_ms[at]:g} ms" for at in order]
    xaxis = {"tickvals": list(range(len(order))), "ticktext": ticks, "fixedrange": True}
    curves = figure_of(traces, 320, xaxis=xaxis, yaxis={"tickformat": ".0%", "range": [0, 1.04], "fixedrange": True})
    return Section(
        "sweep", "Utilisation by step time", "A faster device leaves less time to load.", [Chart("", curves)]
    )
