"""Steps and batches as Parquet."""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unstall.analysis.flat_tables import FlatTable
from unstall.analysis.job import Job
from unstall.analysis.step_range import StepRange
from unstall.errors import UnstallError
from unstall.report.exports.table_files import write_tables
from unstall.timeline.table import Array

_TYPES = {"b": "bool", "i": "int64", "f": "float64", "O": "string"}


def write(job: Job, out: Path, steps: StepRange) -> list[Path]:
    if importlib.util.find_spec("pyarrow") is None:
        raise UnstallError("Parquet needs pyarrow, which is not installed: `pip install pyarrow`, or use --format csv.")
    return write_tables(job, out, steps, ".parquet", _write_table)


def _write_table(parts: Iterable[FlatTable], file: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    def column(values: Array) -> Any:
        data = list(map(_encodable, values)) if values.dtype == object else np.ma.getdata(values)
        return pyarrow.array(data, _TYPES[values.dtype.kind], mask=np.ma.getmaskarray(values))

    tables = (pyarrow.table({_encodable(name): column(values) for name, values in part.items()}) for part in parts)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
