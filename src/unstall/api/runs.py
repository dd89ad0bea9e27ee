"""Stored runs. This module imports the analysis, so `import unstall` loads it only on demand."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from unstall.analysis.job import Job, analyse
from unstall.diagnosis import compare as comparing
from unstall.diagnosis import report as diagnosis
from unstall.diagnosis.whatif import Change, Prediction, predict
from unstall.errors import UnstallError
from unstall.render.json import to_dict
from unstall.render.report import report_text
from unstall.settings import parse_settings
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

    def report(self, threshold: float = diagnosis.FINDING_SHARE) -> Report:
        """`threshold` is the share of the loop that a cause must lose to be a finding."""
        if not 0 < threshold <= 1:
            raise UnstallError(f"The threshold is a share of the loop above 0% and up to 100%, not {threshold:.0%}.")
        return Report(**vars(diagnosis.make_report(_job(self.path), threshold)))

    def whatif(
        self, *settings: str, cores: float | None = None, device_speed: float = 1, free_loading: bool = False
    ) -> Prediction:
        """Predict a change, as `unstall whatif` does. A setting is `NAME=VALUE` or `LOADER:NAME=VALUE`."""
        for name, value in (("number of cores", cores), ("device's speed", device_speed)):
            if value is not None and not 1e-3 <= value <= 1e6:
                raise UnstallError(f"The {name} must be a number from 0.001 to a million, not {value}.")
        change = Change(parse_settings(settings), cores, device_speed, free_loading)
        return predict(_job(self.path), change)


def load(path: str | os.PathLike[str] | None = None) -> Run:
    """Open a stored run; by default, the latest under `.unstall/`."""
    folder = folders.latest() if path is None else Path(path)
    folders.check_is_run(folder)
    return Run(folder)


def compare(before: str | os.PathLike[str], after: str | os.PathLike[str]) -> comparing.Comparison:
    """Each side is a run's folder, or a folder of runs."""
    return comparing.compare(*([_job(run) for run in _runs_in(Path(side))] for side in (before, after)))


def _runs_in(folder: Path) -> list[Path]:
    inside = sorted(filter(folders.is_run, folder.glob("*/"))) if not folders.is_run(folder) else []
    return inside or [folder]


def _job(folder: Path) -> Job:
    return analyse(read_run(folder))
