"""Stored runs. This module imports the analysis, so `import unstall` loads it only on demand."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from unstall.analysis.job import Job, analyse
from unstall.diagnosis.thresholds import FINDING_SHARE
from unstall.diagnosis.whatif import Change
from unstall.errors import UnstallError
from unstall.report.document import Document
from unstall.report.documents.compare import comparison_document
from unstall.report.documents.run import illustrated_run, run_document
from unstall.report.documents.whatif import prediction_document
from unstall.report.exports import check_format, write_export
from unstall.report.files import write_text
from unstall.report.json import to_dict
from unstall.report.metrics import PREFIX, flat_metrics
from unstall.report.renderers.markdown import to_markdown
from unstall.report.renderers.terminal import to_text
from unstall.results import compare as comparing
from unstall.results import prediction as predicting
from unstall.results import report as reporting
from unstall.settings import parse_settings
from unstall.sources.opening import check_paths, open_source
from unstall.store import folders

# A report keeps what it was made from, so that its page shows the same moment of a job that is still running.
_JOB, _FOLDERS = "_job", "_folders"


class Report(reporting.Report):
    """Its attributes are the keys of `unstall report --json`. Printing it gives the whole text."""

    def to_dict(self) -> dict[str, Any]:
        return to_dict(self)

    def to_metrics(self, prefix: str = PREFIX) -> dict[str, float]:
        """The keys of `unstall.metrics()`, for the whole run."""
        return flat_metrics(self, prefix)

    def to_markdown(self, *, gpu_hour_cost: float | None = None) -> str:
        """A summary for an issue or a pull request."""
        return to_markdown(run_document(self, gpu_hour_cost))

    def to_html(self, *, gpu_hour_cost: float | None = None) -> str:
        """The report page, complete in itself. With a price in dollars, it says what the waiting costs."""
        from unstall.report.renderers.page import to_page

        return to_page(self._illustrated(gpu_hour_cost))

    def save_html(self, path: str | os.PathLike[str], *, gpu_hour_cost: float | None = None) -> None:
        write_text(Path(path), self.to_html(gpu_hour_cost=gpu_hour_cost))

    def _illustrated(self, gpu_hour_cost: float | None = None) -> Document:
        return illustrated_run(vars(self).get(_JOB) or _job(*vars(self)[_FOLDERS]), self, gpu_hour_cost)

    def _repr_html_(self) -> str:
        return _in_notebook(self._illustrated(), height=760)

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the run again if it is asked for its page."""
        return {name: value for name, value in vars(self).items() if name != _JOB}

    def __str__(self) -> str:
        return to_text(run_document(self))

    def __repr__(self) -> str:
        return to_text(dataclasses.replace(run_document(self, in_full=False), details=()))


class Comparison(comparing.Comparison):
    """Its attributes are the keys of `unstall compare --json`."""

    def _repr_html_(self) -> str:
        # Charts would add 5 MB to the notebook, and the tables hold all that they show.
        return _in_notebook(dataclasses.replace(comparison_document(self), charts=list), height=640)

    def __repr__(self) -> str:
        return to_text(comparison_document(self))


class Prediction(predicting.Prediction):
    """Its attributes are the keys of `unstall whatif --json`."""

    def _repr_html_(self) -> str:
        return _in_notebook(prediction_document(self), height=300)

    def __repr__(self) -> str:
        return to_text(prediction_document(self))


class Run:
    """A run's folder. Each call reads it afresh, so it also serves a job that is still running."""

    def __init__(self, path: str | os.PathLike[str], *of_other_hosts: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._folders = (self.path, *map(Path, of_other_hosts))

    def __repr__(self) -> str:
        return f"Run({', '.join(repr(str(folder)) for folder in self._folders)})"

    def report(self, threshold: float = FINDING_SHARE) -> Report:
        """`threshold` is the share of the loop that a cause must lose to be a finding."""
        if not 0 < threshold <= 1:
            raise UnstallError(f"The threshold is a share of the loop above 0% and up to 100%, not {threshold:.0%}.")
        job = _job(*self._folders)
        report = Report(**vars(reporting.make_report(job, threshold)))
        vars(report).update({_JOB: job, _FOLDERS: self._folders})
        return report

    def whatif(
        self,
        *settings: str,
        cores: float | None = None,
        device_speed: float = 1,
        free_loading: bool = False,
        **values: int | bool,
    ) -> Prediction:
        """Predict a change, as `unstall whatif` does. A setting is a keyword, or text as for `--set`."""
        for name, value in (("number of cores", cores), ("device's speed", device_speed)):
            if value is not None and not 1e-3 <= value <= 1e6:
                raise UnstallError(f"The {name} must be a number from 0.001 to a million, not {value}.")
        texts = [*settings, *(f"{name}={value}" for name, value in values.items())]
        change = Change(parse_settings(texts), cores, device_speed, free_loading)
        return Prediction(**vars(predicting.predict(_job(*self._folders), change)))

    def export(self, format: str, out: str | os.PathLike[str], *, steps: str | None = None) -> list[Path]:
        """Write another tool's format, as `unstall export` does, and give the files. `steps` is such as "100-200"."""
        check_format(format, steps)
        return write_export(_job(*self._folders), format, Path(out), steps)


def load(path: str | os.PathLike[str] | None = None, *of_other_hosts: str | os.PathLike[str]) -> Run:
    """Open a stored run; by default, the latest under `.unstall/`. Name each host's folder if they differ.

    A torch.profiler trace will do too: a file, several files, or a folder with one for each rank.
    """
    paths = [folders.latest() if path is None else Path(path), *map(Path, of_other_hosts)]
    check_paths(*paths)
    return Run(*paths)


def compare(before: Run | str | os.PathLike[str], after: Run | str | os.PathLike[str]) -> Comparison:
    """Each side is a run, a run's folder, a folder of runs, a trace, or a folder with a trace for each rank."""
    return Comparison(**vars(comparing.compare(_jobs_of(before), _jobs_of(after))))


def _jobs_of(side: Run | str | os.PathLike[str]) -> list[Job]:
    if isinstance(side, Run):
        return [_job(*side._folders)]
    folder = Path(side)
    inside = [] if folders.is_run(folder) else sorted(filter(folders.is_run, folder.glob("*/")))
    return [_job(run) for run in inside or [folder]]


def _in_notebook(document: Document, height: int) -> str:
    from unstall.report.renderers.page import to_notebook

    return to_notebook(document, height)


def _job(*paths: Path) -> Job:
    return analyse(open_source(*paths))
