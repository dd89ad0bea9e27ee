"""Where the model's own time goes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unstall.analysis.layers.profile import LayerSummary, TypeSummary
from unstall.report.charts.figures import Spec, stacked_rows, text
from unstall.report.document import Chart, ChartGroup
from unstall.results.report import Report
from unstall.wording import counted, milliseconds, size

MOST_ROWS = 20


def layer_times(report: Report) -> ChartGroup | None:
    profile = report.layer_profile
    if profile is None or not report.layers:
        return None
    slowest = sorted(report.layers, key=lambda layer: -layer.forward_ms - (layer.backward_ms or 0))[:MOST_ROWS]
    types = profile.types[:MOST_ROWS]
    about_layers = [
        (
            f"{each.name} {each.type}",
            f"{size(each.activation_bytes)} of output, {size(each.parameter_bytes)} of parameters",
        )
        for each in slowest
    ]
    about_types = [(each.type, counted(each.modules, "module")) for each in types]
    cut = f", the slowest {MOST_ROWS} of {len(report.layers):,}" * (len(report.layers) > MOST_ROWS)
    charts = [
        Chart("By layer" + cut, _passes(slowest, about_layers)),
        Chart("By type", _passes(types, about_types)),
    ]
    return ChartGroup(
        "layers", "Layers", f"Time in a typical step, from {counted(profile.steps, 'profiled step')}.", charts
    )


def _passes(rows: Sequence[LayerSummary | TypeSummary], about: Sequence[tuple[str, ...]]) -> Spec:
    forward, backward = np.array([(row.forward_ms, row.backward_ms or 0) for row in rows]).T
    hover = [
        text(*lines, f"forward {milliseconds(row.forward_ms)}, backward {milliseconds(row.backward_ms)}")
        for row, lines in zip(rows, about, strict=True)
    ]
    parts = [("forward", "series-1", forward), ("backward", "series-4", backward)]
    return stacked_rows([lines[0] for lines in about], parts, hover, ticksuffix=" ms")
