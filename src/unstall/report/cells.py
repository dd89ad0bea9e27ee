"""Figures as cells of a table: the text that people read, with the value that it stands for."""

from __future__ import annotations

from unstall import wording
from unstall.report.document import Cell

NOTHING = Cell("-")


def duration(seconds: float | None) -> Cell:
    return Cell(wording.duration(seconds), seconds)


def milliseconds(value: float | None) -> Cell:
    return duration(None if value is None else value / 1000)


def size(nbytes: float | None) -> Cell:
    return Cell(wording.size(nbytes), nbytes)


def percent(share: float | None) -> Cell:
    return Cell(wording.percent(share), share)


def figure(value: float | None) -> Cell:
    return Cell(wording.figure(value), value)


def amount(count: float) -> Cell:
    return Cell(wording.amount(count), count)


def speedup(factor: float | None) -> Cell:
    return NOTHING if factor is None else Cell(wording.speedup(factor, None, None), factor)


def setting(value: int | str | None) -> Cell:
    return NOTHING if value is None else Cell(str(value), value if isinstance(value, int) else None)
