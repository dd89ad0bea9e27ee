from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unstall.cli.pages import PAGE_NAME
from unstall.errors import UnstallError

if TYPE_CHECKING:
    from unstall.api.runs import Run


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
    from unstall.api.runs import compare
    from unstall.experiments.demo.workload import check_requirements, write_project
    from unstall.report.compare import comparison_text
    from unstall.report.console import plain, show
    from unstall.report.report import print_pointer, print_verdict
    from unstall.report.whatif import prediction_text
    from unstall.store import folders

    check_requirements()
    if out is not None and out.is_dir() and any(out.iterdir()):
        raise UnstallError(f"{out} is not empty, and the demo writes a train.py of its own: name a new folder.")
    folder = folders.claim(out)
    (folder / folders.CLAIM).unlink()  # it holds runs, and is not one
    show(sys.stdout, [plain(f"Writing JPEG photos and an ordinary training script to {folder}/")])
    script, before, after = write_project(folder), folder / "before", folder / "after"
    run = _record(script, before, [])
    report = run.report()
    print_verdict(report, sys.stdout)
    report.save_html(before / PAGE_NAME)
    print_pointer(report, sys.stdout, before / PAGE_NAME)
    settings = next((found.settings for found in report.findings if found.settings), None)
    if settings is None:
        show(sys.stdout, ["", plain("No setting of the loader would help on this machine, so the demo ends here.")])
        return
    _type("whatif", str(before), *_flags(settings))
    show(sys.stdout, prediction_text(run.whatif(*settings)))
    _record(script, after, settings)
    _type("compare", str(before), str(after))
    show(sys.stdout, comparison_text(compare(before, after)))


def _record(script: Path, out: Path, settings: list[str]) -> Run:
    from unstall.api.runs import Run
    from unstall.capture.options import Options
    from unstall.experiments.launcher.command import script_command
    from unstall.experiments.launcher.job import JobSpec, run_job
    from unstall.store import folders

    _type("run", "--out", str(out), *_flags(settings), str(script))
    options = Options(str(folders.claim(out).absolute()), settings=settings)
    if code := run_job(JobSpec(script_command([str(script)]), options)):
        raise UnstallError(f"The demo's script ended with status {code}: its error is above.")
    return Run(out)


def _flags(settings: list[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def _type(*words: str) -> None:
    from unstall.report.console import show, unbroken

    show(sys.stdout, ["", unbroken(f"$ unstall {shlex.join(words)}", "bold blue")])
