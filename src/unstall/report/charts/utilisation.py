"""The utilisation graph, with every hole coloured by what was waited on."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.loop.slices import LostByRank, edges_between_steps, highest_in_slices, turn_ends
from unstall.analysis.loop.stalls import Waits
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.report.charts.figures import Spec, TimeAxis, figure_of, hatching, hovering, numbers, text
from unstall.report.document import Chart, ChartGroup
from unstall.report.labels import MODEL, category_label, colour_name
from unstall.timeline.arrays import ratio, stretches
from unstall.timeline.codes import Category
from unstall.timeline.table import Array
from unstall.wording import duration, percent

SLICES = 500
MOST_MARKS = 80
MOST_EPOCH_LINES = 40
SMALLEST_SHARE_NAMED = 0.02
# A wait this many typical turns of the workers long is drawn as the full hole that it is.
HOLE_TURNS = 1.5


def utilisation(job: Job, clock: JobClock, slices: LostByRank, waits: Waits, stall_rows: list[int]) -> ChartGroup:
    """`waits` are the longest of each slice; `stall_rows` are those of them that have a timeline."""
    lead = job.lead
    axis, zero = TimeAxis.spanning(clock.length), clock.zero(lead)
    edges, shares = slices.edges, _shares(slices)
    marks = list(_marks(lead, clock, axis))
    explanations = _explanations(axis, edges, shares, lead.steps.end - zero)
    figure = figure_of(
        [*_areas(axis, edges, shares), explanations, *marks, *_spikes(job, axis, waits, stall_rows)],
        400,
        xaxis=axis.spec(0, clock.length, anchor="y2"),
        yaxis={"domain": [0.34, 0.93], "range": [0, 1], "tickformat": ".0%", "fixedrange": True, "showgrid": False}
        | {"title": {"text": "utilisation"}},
        yaxis2={"domain": [0, 0.27], "rangemode": "tozero", "fixedrange": True, "nticks": 4}
        | {"title": {"text": "longest wait"}, "ticksuffix": f" {_wait_axis(waits).unit}"},
        yaxis3={"domain": [0.935, 1], "range": [-1, 1], "visible": False, "fixedrange": True},
        shapes=_epoch_lines(marks),
        barmode="overlay",
    )
    of_ranks = f", as a mean over {len(job.ranks):,} ranks" if len(job.ranks) > 1 else ""
    lead_in = (
        f"The share of time in which the device had work{of_ranks}, and what it waited for in the rest. "
        "Drag to zoom; double-click to go back."
    )
    return ChartGroup("utilisation", "Utilisation", lead_in, [Chart("", figure)])


def utilisation_edges(lead: Rank, clock: JobClock, waits: Waits) -> Array:
    ends = turn_ends(lead) - clock.zero(lead)
    edges = edges_between_steps(ends, clock.length, SLICES // 2)
    typical = float(np.median(np.diff(ends, prepend=0))) if len(ends) else np.inf
    holes = waits[waits.lost >= max(HOLE_TURNS * typical, clock.length / SLICES / 2)]
    edges = np.union1d(edges, np.concatenate([holes.start, holes.end]))
    return edges[np.diff(edges, prepend=-1) > 1e-6]


def _shares(slices: LostByRank) -> dict[str, tuple[str, Array]]:
    """By label, the colour and the share of each slice: the model's, then the waits', the largest first."""
    lost, in_loop = (each.sum(axis=0, dtype=float) for each in (slices.lost, slices.in_loop))
    shares = {MODEL: (MODEL, ratio(in_loop - lost.sum(axis=1), in_loop).clip(0, 1))}
    for category in sorted(Category, key=lambda category: -lost[:, category].sum()):
        if lost[:, category].any():
            shares[category_label(category.name)] = colour_name(category.name), ratio(lost[:, category], in_loop)
    return shares


def _areas(axis: TimeAxis, edges: Array, shares: dict[str, tuple[str, Array]]) -> Iterator[Spec]:
    x = axis.values(edges)
    for label, (colour, share) in shares.items():
        yield {
            "name": label,
            "x": x,
            "y": numbers(np.append(share, share[-1:]), 3),
            "mode": "lines",
            "stackgroup": "time",
            "line": {"shape": "hv", "width": 0},
            "fillcolor": f"--{colour}",
            "fillpattern": hatching(colour),
            "hoverinfo": "skip",
            "showlegend": bool(share.max(initial=0) >= SMALLEST_SHARE_NAMED),
        }
    outline = {"mode": "lines", "line": {"shape": "hv", "width": 1, "color": "--outline"}, "showlegend": False}
    yield {"x": x, "y": numbers(np.append(shares[MODEL][1], shares[MODEL][1][-1:]), 3), "hoverinfo": "skip", **outline}


def _explanations(axis: TimeAxis, edges: Array, shares: dict[str, tuple[str, Array]], step_ends: Array) -> Spec:
    """Invisible bars, since an area can be hovered over only at its corners."""
    widths = np.diff(edges)
    firsts, lasts = (np.searchsorted(step_ends, at).tolist() for at in (edges[:-1] + 1e-7, edges[1:] - 1e-7))
    texts = []
    for n, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        steps = f"step {first + 1:,}" if first >= last else f"steps {first + 1:,} to {last + 1:,}"
        parts = [f"{percent(share[n])} {name}" for name, (_, share) in shares.items() if share[n] >= 0.005]
        texts.append("<br>".join([f"<b>{duration(widths[n])}{f', {steps}' * (first < len(step_ends))}</b>", *parts]))
    bars = {"x": axis.values(edges[:-1]), "width": axis.values(widths), "offset": 0, "y": [1] * len(widths)}
    return {"type": "bar", **bars, "marker": {"opacity": 0}, "showlegend": False, **hovering(texts)}


def _marks(rank: Rank, clock: JobClock, axis: TimeAxis) -> Iterator[Spec]:
    zero, steps, spans = clock.zero(rank), rank.steps, rank.spans

    def spaced(times: Array, sizes: Array) -> Array:
        return highest_in_slices(times - zero, sizes, clock.length, MOST_MARKS)

    def markers(name: str, symbol: str, times: Array, texts: list[str]) -> Spec:
        points = {"x": axis.values((times - zero).clip(min=0)), "y": [0] * len(times), "yaxis": "y3"}
        marker = {"symbol": symbol, "size": 9, "color": "--ink"}
        return {"name": name, "mode": "markers", "marker": marker, "cliponaxis": False, **points, **hovering(texts)}

    first, last = (rows[steps.is_eval[rows]] for rows in stretches(steps.is_eval))
    if len(first):
        lengths = steps.end[last] - steps.start[first]
        kept = spaced(steps.start[first], lengths)
        bars = {"base": axis.values(steps.start[first[kept]] - zero), "x": axis.values(lengths[kept])}
        marker = {"color": "--faint", "line": {"color": "--faint", "width": 1}}
        yield {"type": "bar", "orientation": "h", "name": "evaluation", "marker": marker, "width": 1, **bars} | {
            "y": [0] * len(kept),
            "yaxis": "y3",
            **hovering([f"Evaluation, {duration(length)}" for length in lengths[kept]]),
        }
    if loaders := [loader for loader in rank.loaders if not loader.is_inner]:
        starts = np.concatenate([each.epochs.start for each in loaders])
        epochs = [(number, each.name) for each in loaders for number in range(1, len(each.epochs) + 1)]
        kept = spaced(starts, -starts)
        texts = [text("Epoch {:,} of {}".format(*epochs[row])) for row in kept.tolist()]
        yield markers("epoch begins", "triangle-down", starts[kept], texts)
    saves = spans[spans.category == Category.checkpoint]
    if len(saves):
        saves = saves[spaced(saves.start, saves.end - saves.start)]
        texts = [f"Checkpoint, {duration(length)}" for length in saves.end - saves.start]
        yield markers("checkpoint saved", "diamond-open", saves.start, texts)


def _epoch_lines(marks: list[Spec]) -> list[Spec]:
    starts: list[float] = next((mark["x"] for mark in marks if mark["name"] == "epoch begins"), [])
    line = {"type": "line", "yref": "y", "y0": 0, "y1": 1, "line": {"color": "--ink", "width": 1, "dash": "dot"}}
    return [{**line, "x0": x, "x1": x} for x in starts[1:]] if len(starts) <= MOST_EPOCH_LINES else []


def _wait_axis(waits: Waits) -> TimeAxis:
    return TimeAxis.spanning(waits.lost.max(initial=0) / 2)


def _spikes(job: Job, axis: TimeAxis, waits: Waits, stall_rows: list[int]) -> list[Spec]:
    """Lines of a fixed width, so that one wait in a week of training still shows."""
    traces = []
    for category in map(Category, np.unique(waits.category)):
        rows = np.flatnonzero(waits.category == category)
        own, colour, texts = waits[rows], f"--{colour_name(category.name)}", []
        for row, lost, place in zip(rows.tolist(), own.lost.tolist(), own.rank.tolist(), strict=True):
            rank = f", rank {job.ranks[place].number}" if len(job.ranks) > 1 else ""
            link = "<br>Click for its timeline" if row in stall_rows else ""
            texts.append(f"<b>{duration(lost)}</b> {category_label(category.name)}{rank}{link}")
        x, y = axis.values((own.start + own.end) / 2), _wait_axis(waits).values(own.lost)
        stems = {
            "x": [each for at in x for each in (at, at, None)],
            "y": [each for top in y for each in (0, top, None)],
        }
        shared = {"yaxis": "y2", "showlegend": False}
        traces.append(
            {"mode": "lines", "line": {"color": colour, "width": 1.5}, "hoverinfo": "skip", **stems, **shared}
        )
        links = [f"stalls-{stall_rows.index(row)}" if row in stall_rows else "" for row in rows.tolist()]
        marker = {"color": colour, "size": [9 if link else 2 for link in links], "opacity": 1, "line": {"width": 0}}
        tips = {"mode": "markers", "x": x, "y": y, "marker": marker, "customdata": links, "cliponaxis": False}
        traces.append({**tips, **shared, **hovering(texts)})
    return traces
