"""A heat map of waiting, by rank and time."""

from __future__ import annotations

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.slices import LostByRank, edges_between_steps, turn_ends
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.report.charts.figures import Spec, TimeAxis, figure_of
from unstall.report.document import Chart, ChartGroup
from unstall.timeline.codes import Category
from unstall.timeline.table import Array
from unstall.wording import percent

SLICES = 160
MOST_ROWS = 128
MOST_LABELS = 16
SMALLEST_SCALE = 30  # percent, so that a healthy job looks it


def heat_map_edges(lead: Rank, clock: JobClock) -> Array:
    return edges_between_steps(turn_ends(lead) - clock.zero(lead), clock.length, SLICES)


def rank_heat_map(job: Job, clock: JobClock, slices: LostByRank) -> ChartGroup | None:
    if len(job.ranks) < 2:
        return None
    edges, lost, in_loop = slices
    shares = lost / np.where(in_loop > 0, in_loop, np.inf)[..., np.newaxis]
    in_collectives = shares[..., Category.peers]
    own = shares.sum(axis=2) - in_collectives
    ranks = np.array([rank.number for rank in job.ranks])
    group = -(-len(ranks) // MOST_ROWS)

    def chart(title: str, shares: Array, sign: int, remark: str) -> Chart:
        means = shares @ np.diff(edges) / clock.length
        worst = int(np.argmax(sign * means))
        caption = (
            f"{remark} Rank {ranks[worst]}: {percent(means[worst])}; the median rank: {percent(np.median(means))}."
        )
        return Chart(title, _heat_map(shares, sign, ranks, group, edges), caption)

    charts = [chart("Own waits", own, 1, "Waits for a rank's own data and code.")]
    if in_collectives.any():
        charts.append(
            chart("Waits for other ranks", in_collectives, -1, "The rank that waits least holds up the rest.")
        )
    grouped = f" A row stands for {group} ranks, and each cell shows the one most at fault." if group > 1 else ""
    return ChartGroup("ranks", "Ranks", f"The share of time that each rank lost.{grouped}", charts, has_tabs=True)


def _heat_map(shares: Array, sign: int, ranks: Array, group: int, edges: Array) -> Spec:
    """With more ranks than pixels, the browser would drop rows, perhaps the one that matters."""
    firsts = range(0, len(ranks), group)
    shown = np.array([first + np.argmax(sign * shares[first : first + group], axis=0) for first in firsts])
    axis = TimeAxis.spanning(edges[-1])
    percents = np.rint(100 * np.take_along_axis(shares, shown, axis=0)).clip(max=100).astype(int)
    trace = {
        "type": "heatmap",
        "x": axis.values(edges),
        "z": percents.tolist(),
        "customdata": ranks[shown].tolist(),
        "hovertemplate": "<b>Rank %{customdata}</b><br>%{z}% lost<extra></extra>",
        "zmin": 0,
        "zmax": max(SMALLEST_SCALE, int(percents.max())),
        "colorscale": [[0, "--heat-0"], [0.4, "--heat-1"], [1, "--heat-2"]],
        "colorbar": {"ticksuffix": "%", "thickness": 10, "outlinewidth": 0},
        "ygap": 2 * (len(firsts) <= MOST_LABELS),
    }
    rows = range(0, len(firsts), -(-len(firsts) // MOST_LABELS))
    yaxis = {"tickvals": list(rows), "ticktext": [f"rank {ranks[row * group]}" for row in rows], "showgrid": False}
    height = 70 + min(3 * MOST_ROWS, max(100, 24 * len(firsts)))
    return figure_of([trace], height, xaxis=axis.spec(0, edges[-1]), yaxis={**yaxis, "autorange": "reversed"})
