"""What charts are made of: plotly figures as plain dictionaries.

A colour is written `--name`. The script looks it up in the style sheet, so charts follow light and dark.
"""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.report.document import printable
from unstall.timeline.table import Array

Spec = dict[str, Any]

DASHES = ("solid", "dash", "dot")
# There are more kinds of wait than colours that everyone can tell apart.
_HATCHED = {"gc": "/", "compile": "/", "transfer": "/", "gil": "/"}
_LONGEST_TEXT = 160
_TIME_UNITS = (("h", 3600, 3 * 3600), ("min", 60, 600), ("s", 1, 0.5), ("ms", 1e-3, 0))


@dataclass(frozen=True)
class TimeAxis:
    """In the unit that suits its length."""

    unit: str
    unit_s: float

    @staticmethod
    def spanning(seconds: float) -> TimeAxis:
        return next(TimeAxis(unit, size) for unit, size, from_s in _TIME_UNITS if seconds >= from_s)

    def values(self, seconds: Array | Sequence[float]) -> list[float | None]:
        return numbers(np.asarray(seconds) / self.unit_s, decimals=3 if self.unit == "ms" else 8)

    def spec(self, start: float, end: float, **more: object) -> Spec:
        return {"range": self.values([start, end]), "ticksuffix": f" {self.unit}", "showgrid": False, **more}


def figure_of(traces: list[Spec], height: int, **layout: object) -> Spec:
    return {"data": traces, "layout": {"height": height, **layout}}


def text(*lines: str) -> str:
    """Plotly reads tags and entities in all text, so any that may be the user's goes through here."""
    cut = (line if len(line) <= _LONGEST_TEXT else line[:_LONGEST_TEXT] + "..." for line in lines if line)
    return "<br>".join(html.escape(printable(line), quote=False) for line in cut)


def hovering(texts: Sequence[str]) -> Spec:
    return {"hovertext": list(texts), "hoverinfo": "text"}


def numbers(values: Array | Sequence[float], decimals: int = 4) -> list[float | None]:
    rounded = np.round(np.asarray(values, dtype=float), decimals).tolist()
    return [value if math.isfinite(value) else None for value in rounded]


def hatching(name: str) -> Spec:
    if name not in _HATCHED:
        return {}
    return {"shape": _HATCHED[name], "bgcolor": f"--{name}", "fgcolor": "--card", "size": 6, "solidity": 0.25}


def paint(name: str) -> Spec:
    """A bar's marker."""
    return {"color": f"--{name}", "pattern": hatching(name)}


def labelled_rows(labels: Sequence[str], **more: object) -> Spec:
    """An axis of rows 0, 1... from the top. Plotly's own categories would merge rows with one name."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [text(_shortened(label)) for label in labels]}
    return {**ticks, "range": [len(labels) - 0.5, -0.5], "showgrid": False, "fixedrange": True, **more}


def stacked_rows(labels: Sequence[str], parts: list[tuple[str, str, Array]], hover: list[str], **xaxis: object) -> Spec:
    """A bar for each label, made of parts: a name, a colour and a value for each row."""
    traces = [
        {"type": "bar", "orientation": "h", "name": text(name), "x": numbers(values, 6), "marker": paint(colour)}
        | hovering(hover)
        for name, colour, values in parts
        if np.nansum(values) > 0
    ]
    height = 80 + len(labels) * (44 if len(labels) < 4 else 26)
    layout = {"barmode": "stack", "bargap": 0.3, "showlegend": len(parts) > 1}
    return figure_of(traces, height, xaxis=xaxis, yaxis=labelled_rows(labels), **layout)


def ranking(rows: Sequence[tuple[str, float]], colour: str, word: Callable[[float], str], suffix: str) -> Spec:
    """A bar for each label and value."""
    labels, values = zip(*rows, strict=True)
    hover = [text(f"{label}: {word(value)}") for label, value in rows]
    return stacked_rows(labels, [("", colour, np.array(values))], hover, ticksuffix=suffix)


def _shortened(label: str, length: int = 52) -> str:
    return label if len(label) <= length else "..." + label[-length:]
