"""Steps and batches as CSV."""

from __future__ import annotations

import codecs
import csv
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from unstall.analysis.flat_tables import FlatTable
from unstall.analysis.job import Job
from unstall.analysis.step_range import StepRange
from unstall.report.document import printable
from unstall.report.exports.table_files import write_tables
from unstall.timeline.table import Array

_ROWS_AT_ONCE = 50_000
_FORMULA_SIGNS = ("=", "+", "-", "@")


def write(job: Job, out: Path, steps: StepRange) -> list[Path]:
    return write_tables(job, out, steps, ".csv", _write_table)


def _write_table(parts: Iterable[FlatTable], file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    for number, table in enumerate(parts):
        if number == 0:
            writer.writerow(map(_as_text, table))
        for first in range(0, len(table["rank"]), _ROWS_AT_ONCE):
            columns = (_cells(column[first : first + _ROWS_AT_ONCE]) for column in table.values())
            writer.writerows(zip(*columns, strict=True))


def _cells(column: Array) -> Iterable[object]:
    if column.dtype == object:
        return map(_as_text, column)
    cells: list[object] = (np.round(column, 9) if column.dtype.kind == "f" else column).tolist()
    return cells


@functools.lru_cache(maxsize=64)
def _as_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
    return "'" * text.lstrip().startswith(_FORMULA_SIGNS) + printable(text)
