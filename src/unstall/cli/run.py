from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from pathlib import Path
from time import sleep
from typing import Annotated

import typer

from unstall.cli.options import FORCE_HELP, Job, Settings, check_positive, is_command, parse_time, trace_options
from unstall.cli.pages import PAGE_NAME, gpu_hour_cost_option
from unstall.errors import UnstallError
from unstall.store.cap import DEFAULT_CAP, MB

_OTHER_LAUNCHERS_FINISH_S = 2
_page = functools.partial(typer.Option, rich_help_panel="The page")
_layers = functools.partial(typer.Option, rich_help_panel="More for --layers")
_trace = functools.partial(typer.Option, rich_help_panel="More for --trace")
_rare = functools.partial(typer.Option, rich_help_panel="Rarely needed")


def run(
    words: Job,
    steps: Annotated[int | None, typer.Option(metavar="N", help="End the job after this many training steps.")] = None,
    time: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="End the job after 30s, 5m, 1h... of its loop.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. By default, a new one in .unstall/.")
    ] = None,
    settings: Settings = None,
    layers: Annotated[bool, typer.Option("--layers", help="Time each module, on some of the steps.")] = False,
    trace: Annotated[bool, typer.Option("--trace", help="Run torch.profiler over a few steps.")] = False,
    html: Annotated[
        Path | None, _page(metavar="FILE", help=f"Where the page goes. By default, {PAGE_NAME} in the run.")
    ] = None,
    no_html: Annotated[bool, _page("--no-html", help="Write no page.")] = False,
    gpu_hour_cost: Annotated[float | None, gpu_hour_cost_option("The page")] = None,
    layers_every: Annotated[
        int | None, _layers(metavar="N", help="Time layers at every Nth step. By default, ever more rarely.")
    ] = None,
    depth: Annotated[int | None, _layers(metavar="N", help="Modules this far down are one layer each.")] = None,
    leaves: Annotated[
        list[str] | None, _layers("--leaf", metavar="CLASS", help="Modules of this class are one layer each.")
    ] = None,
    probes: Annotated[
        list[str] | None,
        _layers("--probe", metavar="PART=MODULE", help="Name a language model's embedding, blocks or head."),
    ] = None,
    trace_wait: Annotated[int | None, _trace(metavar="N", help="Steps before a trace (2).")] = None,
    trace_warmup: Annotated[int | None, _trace(metavar="N", help="Steps to warm it up (2).")] = None,
    trace_active: Annotated[int | None, _trace(metavar="N", help="Steps in it (5).")] = None,
    trace_repeat: Annotated[int | None, _trace(metavar="N", help="How many traces (1).")] = None,
    memory: Annotated[bool, _rare("--memory", help="Read memory at every step, not once a second.")] = False,
    force: Annotated[bool, _rare("--force", help=FORCE_HELP)] = False,
    max_disk: Annotated[
        int, _rare(metavar="MB", help="The most that each host writes. Past it, old records become totals.")
    ] = DEFAULT_CAP // MB,
    hang_after: Annotated[
        str | None, _rare(metavar="TIME", help="The shortest pause that can count as a hang (15s).")
    ] = None,
) -> None:
    """Record a script or any command, then say why it waited.

    \b
    Examples:
      unstall run train.py --epochs 3
      unstall run --for 2m -- torchrun --nproc-per-node 8 train.py
      unstall run --layers --steps 20 train.py
    """
    from unstall.api.launcherless import LAYERS_SWITCH, MEMORY_SWITCH, is_set
    from unstall.capture.options import Options
    from unstall.experiments.launcher.command import check_command, script_command
    from unstall.experiments.launcher.job import JobSpec, run_job, run_unrecorded
    from unstall.experiments.launcher.signals import exit_like
    from unstall.report.files import check_writable
    from unstall.report.renderers.terminal import tell
    from unstall.settings import parse_settings
    from unstall.store import folders

    check_positive(steps, "--steps")
    changes = [str(setting) for setting in parse_settings(settings or [])]
    command = check_command(words) if is_command(words) else script_command(words)
    options = Options(
        "",
        steps=steps,
        seconds=None if time is None else parse_time(time, "--for"),
        settings=changes,
        force=force,
        max_disk=max_disk * MB,
        hang_after=None if hang_after is None else parse_time(hang_after, "--hang-after"),
        memory=memory or is_set(MEMORY_SWITCH),
        layers=layers or is_set(LAYERS_SWITCH),
        layers_every=layers_every,
        depth=depth,
        leaves=leaves or [],
        probes=dict(probe.partition("=")[::2] for probe in probes or []),
        **trace_options(trace, wait=trace_wait, warmup=trace_warmup, active=trace_active, repeat=trace_repeat),
    )
    if html and no_html:
        raise UnstallError("--html and --no-html contradict each other: keep one.")
    if html and html.parent != out:  # the run's own folder is still to be made
        check_writable(html)
    try:
        folder = folders.claim(out)
    except folders.Unwritable as error:
        tell(f"{error.cause}, so nothing is recorded. The job runs all the same.")
        exit_like(run_unrecorded(command, options))
    tell(f"recording to {folder}")
    if not is_command(words) and command[0] != sys.executable:
        tell(f"running the script under {command[0]}, the python on PATH")
    job = JobSpec(command, dataclasses.replace(options, folder=str(folder.absolute())))
    code = run_job(job, on_stall=lambda: _print_hang(folder))
    try:
        if _speaks_for_the_job(folder):
            _print_verdict(folder, None if no_html else html or folder / PAGE_NAME, gpu_hour_cost)
    except UnstallError as error:
        tell(str(error))
    except OSError:
        pass  # standard error is gone, and the job's exit code still has to get out
    finally:
        if sys.exc_info()[0] is not None:
            sys.excepthook(*sys.exc_info())
        exit_like(code)


def _print_hang(folder: Path) -> bool:
    from unstall.analysis.job import analyse
    from unstall.report.document import Paragraph, Tone
    from unstall.report.renderers.terminal import show
    from unstall.report.sections.failures import hang_section
    from unstall.results.hang import find_hang
    from unstall.sources.recorded.run import open_run

    with contextlib.suppress(UnstallError, OSError):
        if hang := find_hang(analyse(open_run(folder))):
            show(
                sys.stderr,
                "",
                hang_section(hang),
                "",
                Paragraph("unstall says this once, and the job goes on.", Tone.DIM),
            )
            return True
    return False


def _speaks_for_the_job(folder: Path) -> bool:
    """Of the launchers that share a run the first does, once the others have had a moment to finish."""
    from unstall.store.scheduler import task_in

    task = task_in(os.environ)
    if task is None or len(list(folder.glob("task-*"))) < 2:
        return True
    if task.number == "0":
        sleep(_OTHER_LAUNCHERS_FINISH_S)
    return task.number == "0"


def _print_verdict(folder: Path, page: Path | None, gpu_hour_cost: float | None) -> None:
    from unstall.api.runs import Run
    from unstall.report.documents.run import full_report_pointer, run_document
    from unstall.report.renderers.terminal import show

    report = Run(folder).report()
    show(sys.stderr, "", run_document(report, gpu_hour_cost, in_full=False))
    if page:
        report.save_html(page, gpu_hour_cost=gpu_hour_cost)
    show(sys.stderr, "", full_report_pointer(report, page))
