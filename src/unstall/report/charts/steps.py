"""A trace's typical step and its worst one, with a lane for the host and one for the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unstall.analysis.devices.time import device_steps
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.report.charts.figures import Spec, TimeAxis, figure_of, hovering, labelled_rows, paint, text
from unstall.report.document import Chart, ChartGroup
from unstall.report.labels import phase_label
from unstall.report.sections.kernels import COMMUNICATION, COMPUTE, COPIES, QUEUED, UNKNOWN_GAPS, idle_in
from unstall.timeline.arrays import stretches
from unstall.timeline.codes import Category, WorkKind
from unstall.timeline.device import Device
from unstall.timeline.intervals import clipped, outside, overlap, union, without
from unstall.timeline.table import Array, Intervals
from unstall.timeline.traced import CallKind
from unstall.wording import duration, percent

# A step is drawn in this many slices, so a page's size does not depend on the trace's.
SLICES = 1500
MOST_OPERATORS = 400
Kinds = dict[tuple[str, str], Intervals]  # by label and colour


def step_timelines(rank: Rank) -> ChartGroup | None:
    if rank.timeline.traced is None or not len(rank.steps):
        return None
    device = max(rank.timeline.devices, key=lambda each: each.work.seconds.sum(), default=None)
    steps = device_steps(rank, device) if device else Intervals(rank.steps.start, rank.steps.end)
    order = np.argsort(steps.seconds, kind="stable").tolist()
    chosen = {order[(len(order) - 1) // 2]: "A typical step"} | {order[-1]: "The worst step"}
    charts = [
        _chart(rank, device, steps[step : step + 1], step, title if len(order) > 1 else "The only step")
        for step, title in chosen.items()
        if steps.seconds[step] > 0
    ]
    lead = "Each gap on the device has the colour of its cause. Gaps too short to draw are added up."
    return ChartGroup("steps", "Inside a step", lead, charts, has_tabs=True) if charts else None


def _chart(rank: Rank, device: Device | None, step: Intervals, number: int, title: str) -> Chart:
    start, end = float(step.start[0]), float(step.end[0])
    edges, axis = np.linspace(start, end, SLICES + 1), TimeAxis.spanning(end - start)
    spans = rank.spans[(rank.spans.end > start) & (rank.spans.start < end)]
    phases = {each: own for each in Category if len(own := union(spans[spans.category == each]))}
    host: Kinds = {(phase_label(each.name), each.name): own for each, own in phases.items()}
    traces, lanes = [*_lane(0, host, edges, axis), *_operators(rank, start, end, axis)], ["host", "operators"]
    caption = f"Step {number + 1:,}{f' of rank {rank.number}' * (rank.world_size > 1)} took {duration(end - start)}."
    if device is not None:
        traces += _lane(2, _on_device(device, phases, start, end), edges, axis)
        lanes.append("device")
        busy = float(overlap(step, union(device.work))[0]) / (end - start)
        caption += f" The device was busy for {percent(busy)} of it."
    layout = {"barmode": "overlay", "showlegend": True, "yaxis": labelled_rows(lanes)}
    figure = figure_of(traces, 130 + 46 * len(lanes), xaxis=axis.spec(0, end - start, showgrid=True), **layout)
    return Chart(f"{title}: {duration(end - start)}", figure, caption)


def _on_device(device: Device, phases: dict[Category, Intervals], start: float, end: float) -> Kinds:
    work, gaps = device.work, gaps_of(device, start, end)
    compute, with_communication = union(work[work.kind == WorkKind.COMPUTE]), union(work[work.kind != WorkKind.COPY])
    return {
        COMPUTE: compute,
        COMMUNICATION: without(with_communication, compute),
        COPIES: without(union(work), with_communication),
        **{idle_in(each.name): without(gaps.host, outside(own, start, end)) for each, own in phases.items()},
        QUEUED: gaps.queued,
        UNKNOWN_GAPS: union(gaps.unknown, device.unrecorded),
    }


def _lane(lane: int, kinds: Kinds, edges: Array, axis: TimeAxis) -> list[Spec]:
    """Each slice goes to the kind that is owed the most time so far, so that short gaps add up to their true share."""
    slices = Intervals(edges[:-1], edges[1:])
    seconds = np.column_stack([overlap(slices, own) for own in kinds.values()])
    owed, kind = np.zeros(len(kinds)), np.zeros(len(slices), int)
    for row, own in enumerate(seconds):
        owed += own
        kind[row] = np.where(own > 1e-3 * own.sum(), owed, -np.inf).argmax()
        owed[kind[row]] -= own.sum()
    first, last = stretches(kind)
    bars, traces = Intervals(edges[first] - edges[0], edges[last + 1] - edges[0]), []
    for number, (label, colour) in enumerate(kinds):
        if len(drawn := bars[kind[first] == number]):
            hover = [f"<b>{label}</b> {duration(seconds[:, number].sum())} in this step"] * len(drawn)
            traces.append(_bars(lane, drawn, axis, hover) | {"name": label, "marker": paint(colour)})
    return traces


def _operators(rank: Rank, start: float, end: float, axis: TimeAxis) -> list[Spec]:
    traced = rank.timeline.traced
    assert traced is not None
    calls = traced.calls
    is_outermost = calls.outermost(calls.kind == int(CallKind.OPERATOR)) == np.arange(len(calls))
    own = calls[
        is_outermost & (calls.end > start) & (calls.start < end) & np.isin(calls.thread, traced.training_threads)
    ]
    own = own[np.argsort(-own.seconds)[:MOST_OPERATORS]]
    hover = [text(traced.names[name], duration(took)) for name, took in zip(own.name, own.seconds, strict=True)]
    shown = clipped(Intervals(own.start - start, own.end - start), 0, end - start)
    return [_bars(1, shown, axis, hover) | {"name": "the longest operators", "marker": paint("outline")}]


def _bars(lane: int, rows: Intervals, axis: TimeAxis, hover: Sequence[str]) -> Spec:
    places = {"y": [lane] * len(rows), "base": axis.values(rows.start), "x": axis.values(rows.seconds)}
    return {"type": "bar", "orientation": "h", "width": 0.62, **places, **hovering(hover)}
