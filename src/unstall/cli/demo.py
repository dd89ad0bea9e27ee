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
    from unstall.report.documents.compare import comparison_document
    from unstall.report.documents.run import full_report_pointer, run_document
    from unstall.report.documents.whatif import prediction_document
    from unstall.report.renderers.terminal import show
    from unstall.store import folders

    check_requirements()
    if out is not None and out.is_dir() and any(out.iterdir()):
        raise UnstallError(f"{out} is not empty, and the demo writes a train.py of its own: name a new folder.")
    folder = folders.claim(out)
    (folder / folders.CLAIM).unlink()  # it holds runs, and is not one
    show(sys.stdout, f"Writing JPEG photos and an ordinary training script to {folder}/")
    script, before, after = write_project(folder), folder / "before", folder / "after"
    run = _record(script, before, [])
    report = run.report()
    show(sys.stdout, "", run_document(report, in_full=False))
    report.save_html(before / PAGE_NAME)
    show(sys.stdout, "", full_report_pointer(report, before / PAGE_NAME))
    settings = next((found.settings for found in report.findings if found.settings), None)
    if settings is None:
        show(sys.stdout, "", "No setting of the loader would help on this machine, so the demo ends here.")
        return
    _type("whatif", str(before), *_flags(settings))
    show(sys.stdout, prediction_document(run.whatif(*settings)))
    _record(script, after, settings)
    _type("compare", str(before), str(after))
    show(sys.stdout, comparison_document(compare(before, after)))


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
    from unstall.report.document import Code, Tone
    from unstall.report.renderers.terminal import show

    show(sys.stdout, "", Code(f"$ unstall {shlex.join(words)}", Tone.STRONG))
