"""Each epoch's start and end, taken apart."""

from __future__ import annotations

import numpy as np

from unstall.analysis.loaders.summary import LoaderSummary
from unstall.report.charts.figures import TimeAxis, figure_of, hovering, numbers, paint, stacked_rows
from unstall.report.document import Chart, ChartGroup
from unstall.results.report import Report
from unstall.wording import counted, duration

MOST_LOADERS = 6
MOST_ROWS = 10
MOST_EPOCHS = 200
# Fields of `Boundary`, in the order in which they happen.
_PARTS = {
    "iter_s": ("iter()", "series-1"),
    "worker_ready_s": ("worker ready", "series-2"),
    "first_batch_s": ("first batch", "series-3"),
    "refill_s": ("refill", "series-4"),
    "tail_s": ("tail", "series-5"),
    "teardown_s": ("teardown", "series-6"),
}


def epoch_boundaries(report: Report) -> ChartGroup:
    loaders = [each for each in report.loaders if each.epochs and not each.is_inner]
    loaders.sort(key=lambda each: -(each.lost_s or 0))
    worst_rank: dict[object, int] = {}
    for loader in loaders:
        worst_rank.setdefault((loader.name, loader.created_at), loader.rank)
    loaders = [loader for loader in loaders if worst_rank[loader.name, loader.created_at] == loader.rank]
    lead = "The training process's time at each epoch's start and end, taken apart."
    charts = [_anatomy(loader, report.ranks > 1) for loader in loaders[:MOST_LOADERS]]
    return ChartGroup("epochs", "Epoch boundaries", lead, charts, has_tabs=True, is_wide=False)


def _anatomy(loader: LoaderSummary, has_ranks: bool) -> Chart:
    epochs = loader.epochs[:MOST_EPOCHS]
    seconds = np.array([[getattr(epoch.boundary, field) for field in _PARTS] for epoch in epochs])
    axis = TimeAxis.spanning(seconds.sum(axis=1).max() / 2)
    parts = [(name, colour, seconds[:, n] / axis.unit_s) for n, (name, colour) in enumerate(_PARTS.values())]
    hover = [
        f"<b>Epoch {epoch.number}</b>, {counted(epoch.new_workers, 'new worker')}<br>"
        + "<br>".join(f"{duration(part)} {name}" for part, (name, _) in zip(row, _PARTS.values(), strict=True) if part)
        for epoch, row in zip(epochs, seconds.tolist(), strict=True)
    ]
    if len(epochs) <= MOST_ROWS:
        figure = stacked_rows([f"epoch {each.number}" for each in epochs], parts, hover, ticksuffix=f" {axis.unit}")
    else:
        columns = [
            {"type": "bar", "name": name, "x0": 1, "y": numbers(values), "marker": paint(colour), **hovering(hover)}
            for name, colour, values in parts
        ]
        yaxis = {"ticksuffix": f" {axis.unit}", "fixedrange": True}
        figure = figure_of(columns, 280, barmode="stack", xaxis={"title": {"text": "epoch"}}, yaxis=yaxis)
    mean = sum(getattr(loader.mean_boundary, field) for field in _PARTS)
    shown = f" The first {len(epochs)} are shown." if loader.epoch_count > len(epochs) else ""
    name = loader.name + (f", rank {loader.rank}" if has_ranks else "")
    caption = f"{name}: {duration(mean)} a boundary, over {counted(loader.epoch_count, 'epoch')}.{shown}"
    return Chart(loader.name, figure, caption)
