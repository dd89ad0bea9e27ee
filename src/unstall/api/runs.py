"""Stored runs. This module imports the analysis, so `import unstall` loads it only on demand."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from unstall.analysis.job import analyse
from unstall.diagnosis import report as diagnosis
from unstall.render.json import to_dict
from unstall.render.report import report_text
from unstall.store import folders
from unstall.store.reader import read_run


class Report(diagnosis.Report):
    """Its attributes are the keys of `unstall report --json`. Printing it gives the whole text."""

    def to_dict(self) -> dict[str, Any]:
        return to_dict(self)

    def __str__(self) -> str:
        return report_text(self, in_full=True)

    def __repr__(self) -> str:
        return report_text(self, in_full=False)


class Run:
    """A run's folder. Each call reads it afresh, so it also serves a job that is still running."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def report(self) -> Report:
        return Report(**vars(diagnosis.make_report(analyse(read_run(self.path)))))


def load(path: str | os.PathLike[str] | None = None) -> Run:
    """Open a stored run; by default, the latest under `.unstall/`."""
    folder = folders.latest() if path is None else Path(path)
    folders.check_is_run(folder)
    return Run(folder)
