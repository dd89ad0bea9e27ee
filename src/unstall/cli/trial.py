from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import AsJson, Force, Job, Settings, is_command, parse_time
from unstall.cli.pages import HtmlFile, save_page
from unstall.errors import UnstallError

_PATCH_SUFFIXES = (".patch", ".diff")


def trial(
    words: Job,
    settings: Settings = None,
    variables: Annotated[
        list[str] | None, typer.Option("--env", metavar="NAME=VALUE", help="A variable of the environment.")
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--args", metavar="ARGS", help="More arguments for the job. Each is one variant."),
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Try the fixes that this run's findings suggest.")
    ] = None,
    patch: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what is kept as a diff.")] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="About how long to take at most. By default, 20 short runs.")
    ] = None,
    force: Force = False,
    html: HtmlFile = None,
    as_json: AsJson = False,
) -> None:
    """Measure a change on short real runs, and check that the job trains on the same data.

    With no change named, it finds the changes too. The job's files are left as they are.

    \b
    Examples:
      unstall try --patch fix.patch train.py
      unstall try --set num_workers=8 -- torchrun --nproc-per-node 2 train.py
      unstall try --args="--batch-size 64" --args="--batch-size 128" train.py
    """
    from unstall.analysis.job import analyse
    from unstall.experiments.launcher.command import check_command, script_command
    from unstall.experiments.trials.change import named_changes
    from unstall.experiments.trials.driver import attempt
    from unstall.experiments.trials.runs import Runner
    from unstall.report.documents.trials import attempt_document
    from unstall.report.files import replacing
    from unstall.report.json import to_json
    from unstall.report.renderers.terminal import show, tell
    from unstall.sources.opening import check_paths, open_source

    changes = named_changes(settings or [], variables or [], arguments or [])
    if changes and earlier:
        raise UnstallError("--from finds the changes to try, and --set, --env and --args name them: keep one way.")
    if patch:
        _check_patch(patch)
    if earlier:
        check_paths(earlier)
    command = check_command(words) if is_command(words) else script_command(words)
    runner = Runner(command, None if budget is None else parse_time(budget, "--budget"), force, tell)
    recorded = analyse(open_source(earlier)) if earlier else None
    tell("the job runs several times, briefly, and all that it writes is thrown away")
    found, folder, diff = attempt(runner, changes, recorded)
    if patch and diff:
        with replacing(patch) as file:
            file.write(diff)
        elsewhere = [f"Apply the patch in {os.path.relpath(folder)}."] * (folder != Path.cwd().resolve())
        found = dataclasses.replace(found, patch=str(patch), notes=[*found.notes, *elsewhere])
    elif patch:
        tell(f"{patch} is not written, since no edit to your own code was kept")
    if as_json:
        print(to_json(found))
    else:
        show(sys.stdout, attempt_document(found))
    if html:
        save_page(html, attempt_document(found))


def _check_patch(path: Path) -> None:
    from unstall.report.files import check_writable

    check_writable(path)
    if path.is_file() and path.stat().st_size and path.suffix not in _PATCH_SUFFIXES:
        raise UnstallError(f"--patch names the diff to write, and would replace {path}: name a file such as fix.patch.")
