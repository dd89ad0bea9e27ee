"""A flame graph of lost time."""

from __future__ import annotations

from collections import defaultdict

from unstall.analysis.job import Job
from unstall.analysis.stacks.lines import lost_stacks
from unstall.report.charts.figures import figure_of, hovering, text
from unstall.report.document import Chart, ChartGroup
from unstall.report.labels import category_label, code_of, colour_name, place_of
from unstall.timeline.stacks import Stack
from unstall.wording import duration, percent

SMALLEST_SHARE = 0.005
DEEPEST = 12
ROW_HEIGHT = 30
CHARACTERS_ACROSS = 140
Node = tuple[str, Stack]  # a category, and lines from the outside in


def flame_graph(job: Job) -> ChartGroup | None:
    seconds: dict[Node, float] = defaultdict(float)
    for category, stacks in lost_stacks(job.detailed).items():
        for stack, lost in stacks.items():
            lines = _shortened(stack)
            for depth in range(len(lines) + 1):
                seconds[category, lines[:depth]] += lost
    total = sum(lost for (_, lines), lost in seconds.items() if not lines)
    if not any(lines for _, lines in seconds):
        return None
    nodes = [node for node, lost in seconds.items() if lost >= SMALLEST_SHARE * total]
    ids = {node: str(number) for number, node in enumerate(nodes)}
    labels = [_label(*node, seconds[node] / total) for node in nodes]
    hover = [
        f"<b>{duration(seconds[node])}</b>, {percent(seconds[node] / total)} of lost time<br>{_description(*node)}"
        for node in nodes
    ]
    colours = ["--library" if lines and not lines[-1].is_users else f"--{colour_name(name)}" for name, lines in nodes]
    trace = {
        "type": "icicle",
        "ids": ["all", *ids.values()],
        "parents": ["", *(ids[category, lines[:-1]] if lines else "all" for category, lines in nodes)],
        "labels": [f" {duration(total)} lost", *labels],
        # Plotly draws nothing if rounding makes children outweigh their parent.
        "values": [total, *(seconds[node] * (1 - 1e-6 * (1 + len(node[1]))) for node in nodes)],
        "branchvalues": "total",
        "tiling": {"orientation": "v", "pad": 0},
        "marker": {"colors": ["--library", *colours], "line": {"color": "--card", "width": 1.5}},
        "leaf": {"opacity": 1},
        "pathbar": {"visible": False},
        "textposition": "middle left",
        **hovering(["All lost time", *hover]),
    }
    rows = 2 + max(len(lines) for _, lines in nodes)
    layout = {"margin": dict.fromkeys("lrtb", 0), "uniformtext": {"minsize": 11, "mode": "hide"}}
    lead = (
        "Lost time by what was waited on, then by call, from the outside in. A wait for a worker shows the worker's "
        "lines. Your code is in colour, libraries in grey. Click to zoom."
    )
    return ChartGroup("flame", "Lost time by line", lead, [Chart("", figure_of([trace], rows * ROW_HEIGHT, **layout))])


def _shortened(stack: Stack) -> Stack:
    """The user's lines, and the library line that they end in."""
    kept = [line for depth, line in enumerate(stack) if line.is_users or depth == 0]
    return tuple(reversed(kept[:DEEPEST]))


def _label(category: str, lines: Stack, share: float) -> str:
    """As much as is likely to fit, since a label that does not is hidden."""
    if not lines:
        return text(f" {category_label(category)}")
    place = place_of(lines[-1]).rpartition("/")[2]
    options = (f" {place}   {code_of(lines[-1])}", f" {place}   {lines[-1].function}", f" {place}")
    return text(next((option for option in options if len(option) <= share * CHARACTERS_ACROSS), options[-1]))


def _description(category: str, lines: Stack) -> str:
    return text(place_of(lines[-1]), code_of(lines[-1])) if lines else category_label(category)
