from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unstall.cli.pages import PAGE_NAME
from unstall.cli.trial import trial
from unstall.errors import UnstallError

if TYPE_CHECKING:
    from unstall.api.runs import Run

BUDGET = "90s"


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for its files. By default, one in .unstall/.")
    ] = None,
) -> None:
    """Find and fix the wait in a small real training job.

    \b
    Example:
      unstall demo
    """
    from unstall.experiments.demo.workload import check_requirements, write_project
    from unstall.report.documents.run import full_report_pointer, run_document
    from unstall.report.renderers.terminal import show
    from unstall.store import folders

    check_requirements()
    if out is not None and out.is_dir() and any(out.iterdir()):
        raise UnstallError(f"{out} is not empty, and the demo writes a train.py of its own: name a new folder.")
    folder = folders.claim(out)
    (folder / folders.CLAIM).unlink()  # it holds runs, and is not one
    show(sys.stdout, f"Writing JPEG photos and an ordinary training script to {folder}/")
    script, before, patch = write_project(folder), folder / "before", folder / "fix.patch"
    report = _record(script, before).report()
    show(sys.stdout, "", run_document(report, in_full=False))
    report.save_html(before / PAGE_NAME)
    show(sys.stdout, "", full_report_pointer(report, before / PAGE_NAME))
    _type("try", "--from", str(before), "--patch", str(patch), "--budget", BUDGET, str(script))
    trial([str(script)], earlier=before, patch=patch, budget=BUDGET)


def _record(script: Path, out: Path) -> Run:
    from unstall.api.runs import Run
    from unstall.capture.options import Options
    from unstall.experiments.launcher.command import script_command
    from unstall.experiments.launcher.job import JobSpec, run_job
    from unstall.store import folders

    _type("run", "--out", str(out), str(script))
    options = Options(str(folders.claim(out).absolute()))
    if code := run_job(JobSpec(script_command([str(script)]), options)):
        raise UnstallError(f"The demo's script ended with status {code}: its error is above.")
    return Run(out)


def _type(*words: str) -> None:
    from unstall.report.document import Code, Tone
    from unstall.report.renderers.terminal import show

    show(sys.stdout, "", Code(f"$ unstall {shlex.join(words)}", Tone.STRONG))
