"""Predicted throughput against the number of workers."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.diagnosis.gains import most_workers
from unstall.diagnosis.settings import obstacle_to
from unstall.diagnosis.thresholds import AS_GOOD
from unstall.diagnosis.whatif import Change
from unstall.report.charts.figures import Spec, figure_of, hovering, numbers
from unstall.report.document import Chart, ChartGroup
from unstall.results.findings import Finding
from unstall.results.prediction import predict_with
from unstall.results.report import Report
from unstall.settings import Setting, parse_settings
from unstall.simulation.model import Replay
from unstall.wording import counted, figure, speedup

COUNTS = (0, 1, 2, 4, 8, 16, 32, 64)
# Each point is a replay, so the curve ends once this many in a row have gained nothing.
POINTS_PAST_THE_BEST = 2


def worker_curve(job: Job, report: Report) -> ChartGroup | None:
    """For the loader that loses the most, on the rank that does."""
    replay = Replay(max(job.detailed, key=lambda each: sum(loader.lost_s for loader in each.loaders)))
    # Once that rank is faster, the slowest of the others sets the pace.
    others = sorted((each for each in job.detailed if each is not replay.rank), key=lambda each: -each.own_lost_s)
    replays = [replay, *map(Replay, others[:1])]
    candidates = [costs for costs in replay.costs if costs.loader.settings.is_dataloader]
    if not candidates:
        return None
    costs = max(candidates, key=lambda costs: costs.loader.lost_s)
    loader, most = costs.loader, most_workers(replay.recorded.cores)
    now, points, best = loader.settings.num_workers, {}, 0
    left_out = ""
    advised = _advised(report, loader.name)
    for count in sorted({now, *advised, *(count for count in COUNTS if count <= most)}):
        if obstacle := obstacle_to(replay.rank, loader, num_workers=count):
            left_out = f" Other numbers are left out: {obstacle.reason}."
            continue
        found = advised.get(count) or predict_with(replays, Change([Setting("num_workers", count, loader.name)]))
        if found.speedup and found.low and found.high:
            points[count] = (1.0, 1.0, 1.0) if count == now else (found.speedup, found.low, found.high)
            best = count if best not in points or points[count][0] > points[best][0] * (1 + AS_GOOD) else best
        if count > max([now, *advised]) and sum(each > best for each in points) >= POINTS_PAST_THE_BEST:
            break
    if len(points) < 2 or now not in points:
        return None
    unit, rate = ("samples", report.samples_per_s) if report.samples_per_s else ("steps", report.steps_per_s)
    if best == now or points[best][1] <= 1:
        caption = f"{loader.name}: no other number of workers is clearly faster than {now}."
    else:
        caption = f"{loader.name}: {counted(best, 'worker')} would give {speedup(*points[best])}."
    lead = "Predicted by replaying this run with only num_workers changed."
    chart = Chart("", _curve(points, now, rate, unit), caption + left_out)
    return ChartGroup("workers", "Number of workers", lead, [chart], is_wide=False)


def _advised(report: Report, loader: str) -> dict[int, Finding]:
    """By number of workers, the findings that change only that. The curve takes their figures, and makes no second."""
    fixes = (
        (parse_settings(each.settings), each) for each in [*report.findings, *report.minor] if each.loader == loader
    )
    return {
        settings[0].value: finding
        for settings, finding in fixes
        if [each.name for each in settings] == ["num_workers"] and finding.speedup and not finding.is_upper_bound
    }


def _curve(points: dict[int, tuple[float, float, float]], now: int, rate: float, unit: str) -> Spec:
    likely, low, high = (numbers(column) for column in np.array(list(points.values())).T * rate)
    edge = {"mode": "lines", "line": {"width": 0}, "hoverinfo": "skip", "showlegend": False}
    hover = [
        f"<b>{counted(count, 'worker')}</b><br>{figure(gain[0] * rate)} {unit}/s<br>"
        + ("as recorded" if count == now else speedup(*gain))
        for count, gain in points.items()
    ]
    measured = {
        "x": [list(points).index(now)],
        "y": [rate],
        "marker": {"color": "--ink", "size": 12, "symbol": "diamond"},
    }
    traces = [
        {"y": low, **edge},
        {"y": high, "fill": "tonexty", "fillcolor": "--band", **edge, "name": "likely range", "showlegend": True},
        {"name": "predicted", "y": likely, "mode": "lines+markers", "line": {"color": "--accent"}, **hovering(hover)},
        {"name": "measured", "mode": "markers", "hoverinfo": "skip", **measured},
    ]
    xaxis = {"tickvals": list(range(len(points))), "ticktext": list(map(str, points)), "title": {"text": "num_workers"}}
    yaxis = {"rangemode": "tozero", "title": {"text": f"{unit}/s"}, "fixedrange": True}
    return figure_of(traces, 280, xaxis={**xaxis, "showgrid": False, "fixedrange": True}, yaxis=yaxis)
