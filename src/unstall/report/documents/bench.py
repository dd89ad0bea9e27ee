"""What `bench` measured, and the mode that it advises."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from unstall.report import cells
from unstall.report.charts.figures import DASHES, figure_of, hovering, numbers, stacked_rows, text
from unstall.report.document import (
    Chart,
    ChartGroup,
    Code,
    Document,
    Headline,
    Paragraph,
    Part,
    Row,
    Section,
    Table,
    Tone,
    group_label,
)
from unstall.wording import counted, figure, milliseconds, percent, size

if TYPE_CHECKING:
    from unstall.experiments.bench.results import Advice, BenchResult, Budget, Mode

_NOTABLE_SLOWDOWN = 2
_COLOURS = 5
_SPREAD = ["mean", "p50", "p95", "p99", "min", "max"]
_THREAD_CAVEAT = (
    "The simulated step leaves the GIL free. A model that is busy in Python shares it with Prefetch's thread, "
    "so check the gain with `unstall run`."
)


def bench_document(result: BenchResult) -> Document:
    measured = [mode for mode in result.modes if mode.timings]
    advised = result.advice if measured else []
    remarks = [*_reasons(result), *map(Paragraph, _notes(result, measured))]
    uses_a_thread = any((advice.mode or "").startswith("prefetch") for advice in advised)
    return Document(
        _headline(advised[0] if advised else None),
        result.data.name,
        lead=[Paragraph(_workload(result))],
        verdict=[Section(f"Advice for a {advice.step_ms:g} ms step", list(_advice(advice))) for advice in advised],
        notes=[Paragraph(_THREAD_CAVEAT, Tone.DIM)] if uses_a_thread else [],
        charts=lambda: [_mode_charts(result, measured), _sweep_chart(result, measured)] if measured else [],
        details=[*(_timings(result, measured) if measured else []), *([Section("", remarks)] if remarks else [])],
        ends_with_verdict=True,
    )


def _headline(advice: Advice | None) -> Headline:
    if advice is None or advice.mode is None:
        return Headline("No mode can be recommended")
    utilisation = percent(advice.utilization)
    gain = f"{advice.speedup_over_lazy:.2f}x lazy, " if advice.speedup_over_lazy and advice.mode != "lazy" else ""
    return Headline(
        f"Use {advice.mode}: {gain}{utilisation} utilisation with a {advice.step_ms:g} ms step", advice.mode
    )


def _workload(result: BenchResult) -> str:
    data, request = result.data, result.request
    epochs = counted(request.epochs, "epoch")
    if data.batches is not None:
        epochs += f" of {counted(data.batches, 'batch', 'batches')}"
    if data.samples is not None:
        epochs += f" ({counted(data.samples, 'sample')})"
    warmup = counted(request.warmup, "warm-up batch", "warm-up batches")
    return f"{data.name}: {epochs}, after {warmup}, on {counted(result.cores, 'core')}"


def _timings(result: BenchResult, modes: list[Mode]) -> Iterator[Section]:
    headers = ["mode", "utilisation", "idle", "samples/s", "slowdown", "set-up", "memory", "disk"]
    for at, step_ms in enumerate(result.request.step_ms):
        summary = Table(headers, [_mode_row(result, mode, at) for mode in modes])
        yield Section(f"With a {step_ms:g} ms step", [summary, _spreads(modes, at)])
    if len(result.advice) > 1:
        yield Section("Utilisation by step time", [_sweep(result, modes)])


def _mode_row(result: BenchResult, mode: Mode, at: int) -> Row:
    timing = mode.timings[at]
    return (
        _marked(result, mode, at),
        *map(cells.percent, (timing.utilization, 1 - timing.utilization)),
        cells.figure(timing.samples_per_s),
        cells.speedup(result.slowdown(mode, at)),
        cells.duration(mode.setup_s),
        cells.size(mode.memory_bytes),
        cells.size(mode.disk_bytes) if mode.disk_bytes else cells.NOTHING,
    )


def _marked(result: BenchResult, mode: Mode, at: int) -> str:
    return mode.name + " (use this)" * (mode.name == result.advice[at].mode)


def _spreads(modes: list[Mode], at: int) -> Table:
    rows: list[Row] = [
        (
            group_label(part, place),
            mode.name,
            *(cells.figure(getattr(getattr(mode.timings[at], part), name)) for name in _SPREAD),
        )
        for part in ("fetch", "step")
        for place, mode in enumerate(modes)
    ]
    return Table(["ms", "", *_SPREAD], rows)


def _sweep(result: BenchResult, modes: list[Mode]) -> Table:
    steps = sorted(enumerate(result.request.step_ms), key=lambda step: -step[1])
    rows: list[Row] = []
    for mode in modes:
        shortest = result.keeps_up_from_ms(mode)
        reach = "never" if shortest is None else "always" if shortest == steps[-1][1] else f"down to {shortest:g} ms"
        rows.append((mode.name, *(cells.percent(mode.timings[at].utilization) for at, _ in steps), reach))
    return Table(["mode", *(f"{step_ms:g} ms" for _, step_ms in steps), "keeps up"], rows)


def _reasons(result: BenchResult) -> list[Paragraph]:
    names: dict[str, list[str]] = {}
    for mode in result.modes:
        if not mode.timings:
            names.setdefault(f"{mode.status}: {mode.reason}", []).append(mode.name)
        elif mode.same_data is False:
            names.setdefault(f"gave other data: {mode.data_note}.", []).append(mode.name)
    return [Paragraph(f"{', '.join(group)} {reason}", Tone.WARNING) for reason, group in names.items()]


def _notes(result: BenchResult, measured: list[Mode]) -> Iterator[str]:
    data = result.data
    if measured and all(mode.same_data for mode in measured):
        yield "Every mode that ran delivered the same data."
    unsure: dict[str | None, list[str]] = {}
    for mode in measured:
        if mode.same_data is None:
            unsure.setdefault(mode.data_note, []).append(mode.name)
    for note, names in unsure.items():
        yield f"Data check of {'all modes' if len(names) == len(measured) else ', '.join(names)}: {note}."
    if data.cut_short and measured:
        whole = f" from {data.full_batches:,} batches" if data.full_batches else ""
        decoded = f" The whole is about {size(data.full_bytes)} decoded." if data.full_bytes else ""
        yield (
            f"Epochs were cut{whole} (see --batches), so their starts weigh more than in training, "
            f"and set-up, memory and disk are for this part only.{decoded}"
        )
    if (data.first_pass_slowdown or 0) >= _NOTABLE_SLOWDOWN:
        yield (
            f"The very first pass was {data.first_pass_slowdown:.1f} times slower than the second. If that was "
            "storage, and the data does not fit in memory, training will read more slowly than these modes did."
        )


def _advice(advice: Advice) -> Iterator[Part]:
    yield Paragraph(_budget(advice.budget))
    if advice.mode is None:
        yield Paragraph("No mode that ran can be recommended.", Tone.STRONG)
        return
    gain = f"{percent(advice.utilization)} utilisation"
    if advice.speedup_over_lazy is not None and advice.mode != "lazy":
        gain += f", {advice.speedup_over_lazy:.2f}x lazy"
    if advice.keeps_up:
        yield Paragraph(f"Use {advice.mode}, the least change that keeps up: {gain}.", Tone.STRONG)
    else:
        yield Paragraph(
            f"No usable mode keeps up. Use {advice.mode} ({gain}), and make batches cheaper to load.", Tone.STRONG
        )
    if advice.code is not None:
        yield Code(advice.code, language="python")


def _budget(budget: Budget) -> str:
    opening = f"Decode budget: {budget.budget_ms:g} ms a batch"
    if budget.decode_ms is None or budget.budget_per_sample_ms is None or budget.decoders_needed is None:
        return f"{opening}. What decoding takes is unknown, as lazy was not measured."
    spent = (
        f"{opening} ({milliseconds(budget.budget_per_sample_ms)} a sample). "
        f"Decoding takes {milliseconds(budget.decode_ms)}"
    )
    if budget.decoders_needed <= 1:
        return f"{spent}, which fits."
    return f"{spent}, so it needs {budget.decoders_needed} decoders at once, or a cache."


def _mode_charts(result: BenchResult, modes: list[Mode]) -> ChartGroup:
    charts = []
    for at, step_ms in enumerate(result.request.step_ms):
        timings = [mode.timings[at] for mode in modes]
        busy = np.array([timing.utilization for timing in timings])
        hover = [
            text(mode.name, f"{percent(each.utilization)} utilisation, {figure(each.samples_per_s)} samples/s")
            for mode, each in zip(modes, timings, strict=True)
        ]
        parts = [("working", "model", busy), ("waiting for data", "input", 1 - busy)]
        bars = stacked_rows([_marked(result, mode, at) for mode in modes], parts, hover, tickformat=".0%", range=[0, 1])
        charts.append(Chart(f"{step_ms:g} ms step", bars))
    return ChartGroup("modes", "Modes", "How a simulated device spends its time with each one.", charts, has_tabs=True)


def _sweep_chart(result: BenchResult, modes: list[Mode]) -> ChartGroup | None:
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
    return ChartGroup(
        "sweep", "Utilisation by step time", "A faster device leaves less time to load.", [Chart("", curves)]
    )
