"""What the training process and each worker were doing around the worst waits."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.waits import WAIT_PARTS
from unstall.analysis.loop.slices import Phases, phases
from unstall.analysis.loop.stalls import Stall, awaited_ranks
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.report.charts.figures import Spec, TimeAxis, figure_of, hovering, labelled_rows, paint, text
from unstall.report.document import Chart, ChartGroup
from unstall.report.labels import category_label, colour_name, phase_label
from unstall.timeline.codes import UNKNOWN, Category, Outcome
from unstall.timeline.loading import Batches
from unstall.timeline.table import Array
from unstall.wording import duration, percent

MOST_SEGMENTS_A_SIDE = 250
MOST_BATCHES = 600
MOST_WORKERS = 64
STEPS_AROUND = 4
SMALLEST_SHARE_NAMED = 0.02
# Data reaches this many times further than the first view, for panning.
REACH = 4
_WAITED_FOR = {
    "sampler": "the sampler",
    "starting": "the worker to start",
    "sampling": "its samples to be read",
    "collating": "its collation",
    "handoff": "the hand-off between processes",
    "tail": "the dataset to end",
    "teardown": "the workers to exit",
}


@dataclass
class _Lanes:
    """Bars by kind. Instants are given on the rank's clock, and drawn from the stall's start."""

    zero: float
    axis: TimeAxis
    training_lane: int = 0
    labels: list[str] = field(default_factory=list)
    bars: dict[tuple[str, str], list[tuple[int, float, float, str]]] = field(default_factory=lambda: defaultdict(list))

    def lane(self, label: str) -> int:
        self.labels.append(label)
        return len(self.labels) - 1

    def add(self, lane: int, kind: str, colour: str, start: float, end: float, hover: str) -> None:
        if end > start:
            self.bars[kind, colour].append((lane, start - self.zero, end - start, hover))

    def traces(self, view_s: float) -> list[Spec]:
        traces = []
        for (kind, colour), bars in self.bars.items():
            lanes, starts, lengths, texts = zip(*bars, strict=True)
            outline = {"line": {"color": "--outline", "width": int(colour == "batch")}}  # however short, a batch shows
            is_named = lanes[0] > self.training_lane or float(sum(lengths)) >= SMALLEST_SHARE_NAMED * view_s
            traces.append(
                {"type": "bar", "orientation": "h", "name": kind, "marker": paint(colour) | outline, "width": 0.62}
                | {"showlegend": is_named}
                | {"y": lanes, "base": self.axis.values(starts), "x": self.axis.values(lengths), **hovering(texts)}
            )
        return traces


def stall_timelines(job: Job, stalls: list[Stall], clock: JobClock) -> ChartGroup:
    lead = "What each process was doing around the longest waits. Time counts from the wait's start."
    charts = [_timeline(job, stall, clock) for stall in stalls]
    return ChartGroup("stalls", "Worst stalls", lead, charts, has_tabs=True)


def _timeline(job: Job, stall: Stall, clock: JobClock) -> Chart:
    rank, awaited = stall.rank, stall.awaited()
    call = awaited[0].next_calls[awaited[1] : awaited[1] + 1] if awaited else None
    batch = awaited[0].batches[call.batch[call.batch >= 0]] if awaited and call else None
    typical = float(np.median(rank.steps.end - rank.steps.start)) if len(rank.steps) else 0
    margin = max(STEPS_AROUND * typical, (stall.end - stall.start) / 3)
    first, last = np.searchsorted(rank.spans.start, [stall.start - REACH * margin, stall.end + REACH * margin])
    near_first, near_last = np.searchsorted(rank.spans.start, [stall.start, stall.end])
    rows = slice(max(0, first - 1, near_first - MOST_SEGMENTS_A_SIDE), min(last, near_last + MOST_SEGMENTS_A_SIDE))
    spans = phases(rank.spans[rows])
    start, end = float(spans.start[0]), float(spans.end[-1])
    begins = min(stall.start - margin, batch.start.min(initial=np.inf) if batch is not None else np.inf)
    view = max(start, begins), min(end, stall.end + margin)

    lanes = _Lanes(stall.start, TimeAxis.spanning((view[1] - view[0]) / 4))
    _add_training(lanes, stall, spans, _waits_for_ranks(job, rank, spans.start))
    arrows = []
    for loader in sorted(rank.loaders, key=lambda loader: not awaited or loader is not awaited[0]):
        own = batch if awaited and loader is awaited[0] else None
        if (lane := _add_workers(lanes, loader, own, (start, end), stall, len(rank.loaders) > 1)) is not None:
            assert own is not None and call is not None
            tail, head = lanes.axis.values([own.end[0] - stall.start, call.end[0] - stall.start])
            arrow = {"ax": tail, "ay": lane, "axref": "x", "ayref": "y", "x": head, "y": lanes.training_lane + 0.3}
            arrows.append({**arrow, "text": "", "arrowhead": 2, "arrowwidth": 1.5, "arrowcolor": "--ink"})
    x0, x1 = lanes.axis.values([0, stall.end - stall.start])
    band = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": x0, "x1": x1, "layer": "below"}
    figure = figure_of(
        lanes.traces(float(view[1] - view[0])),
        90 + len(lanes.labels) * (42 if len(lanes.labels) < 8 else 20),
        barmode="overlay",
        showlegend=True,
        xaxis=lanes.axis.spec(view[0] - stall.start, view[1] - stall.start, showgrid=True),
        yaxis=labelled_rows(lanes.labels),
        shapes=[{**band, "fillcolor": "--band", "line": {"width": 0}}],
        annotations=arrows,
    )
    label, whose = category_label(stall.category.name), f"Rank {rank.number}, " if len(job.ranks) > 1 else ""
    when = f"{duration(stall.start - clock.zero(rank))} into the loop, at step {stall.step:,}"
    why = _explanation(*awaited) if awaited else ""
    if stall.category == Category.peers:
        (why,) = _waits_for_ranks(job, rank, np.array([stall.start]))
    caption = f"{whose}{when}: {duration(stall.lost_s)} lost to {label}. {why}"
    return Chart(f"{duration(stall.lost_s)} at step {stall.step:,}", figure, caption, colour_name(stall.category.name))


def _waits_for_ranks(job: Job, rank: Rank, instants: Array) -> list[str]:
    """What a wait in a collective at each instant was for."""
    if len(job.ranks) == 1:
        return [""] * len(instants)
    return [
        "No rank came later, so this is the collective itself."
        if late == rank.number
        else f"It waited for rank {late}."
        for late in awaited_ranks(job, rank, instants)
    ]


def _add_training(lanes: _Lanes, stall: Stall, spans: Phases, for_ranks: list[str]) -> None:
    rank = stall.rank
    device = lanes.lane("device") if rank.device != "cpu" else None
    lane = lanes.training_lane = lanes.lane("training process")
    steps = np.searchsorted(rank.steps.end, spans.start, side="right") + 1
    columns = (spans.start, spans.end, spans.category, spans.lost, steps)
    for start, end, code, lost, step, why in zip(*(column.tolist() for column in columns), for_ranks, strict=True):
        category = Category(code)
        label = phase_label(category.name)
        idle = f", {duration(lost)} of it lost" if 0 < lost < 0.99 * (end - start) else ""
        hover = f"<b>{label}</b> {duration(end - start)}{idle}<br>step {step:,}"
        lanes.add(lane, label, category.name, start, end, f"{hover}<br>{why}" if category == Category.peers else hover)
        if device is not None:
            lanes.add(device, "device busy", "model", start, end - lost, "device busy")


def _add_workers(
    lanes: _Lanes, loader: Loader, awaited: Batches | None, window: tuple[float, float], stall: Stall, named: bool
) -> int | None:
    """Gives the lane of the `awaited` batch, which is one row or none."""
    rows = np.flatnonzero((loader.batches.sent > window[0]) & (loader.batches.start < window[1]))
    distance = np.maximum(loader.batches.start[rows] - stall.end, stall.start - loader.batches.end[rows])
    rows = np.sort(rows[np.argsort(distance)[: MOST_BATCHES // len(stall.rank.loaders)]])
    batches = loader.batches[rows]
    used_by = np.full(len(loader.batches) + 1, -1)
    used_by[loader.next_calls.batch] = loader.next_calls.step
    starts = loader.workers
    starts = starts[starts.is_new & (starts.ready > window[0]) & (loader.epochs.start[starts.epoch] < window[1])]
    wanted = awaited.worker.tolist() if awaited is not None else []
    epochs = np.flatnonzero((loader.epochs.last_call > window[0]) & (loader.epochs.start < window[1]))
    workers = [*wanted, *range(loader.epochs.workers[epochs].max(initial=0)), *np.unique(batches.worker).tolist()]
    found = None
    for worker in sorted(list(dict.fromkeys(workers))[: max(len(wanted), MOST_WORKERS - len(lanes.labels))]):
        lane = lanes.lane(
            (f"{loader.name} " if named else "") + ("in-process" if worker == UNKNOWN else f"worker {worker}")
        )
        own = starts[starts.index == worker]
        for start, ready in zip(
            loader.epochs.start[own.epoch[:MOST_BATCHES]].tolist(), own.ready.tolist(), strict=False
        ):
            lanes.add(lane, "worker starting", "starting", start, ready, f"<b>starting</b> {duration(ready - start)}")
        for row in rows[batches.worker == worker].tolist():
            start, end = float(loader.batches.start[row]), float(loader.batches.end[row])
            is_awaited = worker in wanted and awaited is not None and start == awaited.start[0]
            kind = ("the batch waited for", "awaited") if is_awaited else ("fetching a batch", "batch")
            lanes.add(lane, *kind, start, end, _batch_hover(loader, row, int(used_by[row])))
            found = lane if is_awaited else found
    return found


def _batch_hover(loader: Loader, row: int, step: int) -> str:
    batches = loader.batches
    took = batches.end[row] - batches.start[row]
    if batches.outcome[row] != Outcome.BATCH:
        return f"<b>{'end of the data' if batches.outcome[row] == Outcome.END else 'failed'}</b> {duration(took)}"
    name = f"batch for step {step + 1:,}" if step >= 0 else "unused batch"
    on_cpu = f"<br>{percent(min(1, batches.cpu[row] / took))} on CPU" if took > 0 and batches.cpu[row] >= 0 else ""
    return f"<b>{name}</b> {duration(took)}{on_cpu}<br>{text(_slowest_sample(loader, row))}"


def _slowest_sample(loader: Loader, row: int) -> str:
    slowest, index = loader.batches.slowest[row], loader.batches.slowest_index[row]
    which = f", index {index}," if index >= 0 and not loader.settings.iterable else ""
    return "" if np.isnan(slowest) else f"Its slowest sample{which} took {duration(slowest)}."


def _explanation(loader: Loader, place: int) -> str:
    call = loader.next_calls[place : place + 1]
    epoch = f"epoch {call.epoch[0] + 1:,} of {loader.name}"
    mostly = _WAITED_FOR.get(
        max(WAIT_PARTS, key=lambda part: float(getattr(loader.wait_parts, part)[place])), "the loader"
    )
    if call.outcome[0] == Outcome.END:
        return f"The training process was waiting for {epoch} to end, mostly for {mostly}."
    worker = f", from worker {call.worker[0]}" if call.worker[0] != UNKNOWN else ""
    said = f"The training process was waiting for batch {call.place[0] + 1:,} in {epoch}{worker}, mostly for {mostly}."
    if (row := int(call.batch[0])) >= 0:
        took = loader.batches.end[row] - loader.batches.start[row]
        said += f" That batch took {duration(took)} to fetch. {_slowest_sample(loader, row)}"
    return said
