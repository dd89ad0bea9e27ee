from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import AsJson, Pick, Target, check_positive, parse_time
from unstall.cli.pages import HtmlFile, save_page
from unstall.errors import UnstallError


def tune(
    target: Target,
    earlier: Annotated[Path | None, typer.Option("--from", metavar="RUN", help="Take the step from this run.")] = None,
    step_ms: Annotated[
        float | None, typer.Option(metavar="MS", help="The step's length. By default, a few real steps are timed.")
    ] = None,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="About how long to search for, and then to measure the winner.")
    ] = "60s",
    batches: Annotated[int, typer.Option(metavar="N", help="Batches to time for each setting.")] = 100,
    keep_order: Annotated[bool, typer.Option("--keep-order", help="Do not try in_order=False.")] = False,
    pick: Pick = None,
    html: HtmlFile = None,
    as_json: AsJson = False,
) -> None:
    """Search a loader's settings, and measure the winner.

    \b
    Examples:
      unstall tune train.py --config small.yaml
      unstall tune --step-ms 40 --budget 2m data:make_loader
    """
    from unstall.experiments.harness.step import REAL_STEPS, Step, check_step_ms
    from unstall.experiments.launcher.command import script_command
    from unstall.experiments.trials.runs import Runner
    from unstall.experiments.tune import driver
    from unstall.experiments.tune.results import Request
    from unstall.report.documents.tune import tuning_document
    from unstall.report.json import to_json
    from unstall.report.renderers.terminal import progress_bar, show, tell
    from unstall.wording import duration

    if earlier is not None and step_ms is not None:
        raise UnstallError("--from and --step-ms both give the step's length: keep one.")
    if step_ms is not None:
        check_step_ms(step_ms)
    check_positive(batches, "--batches")
    subject, budget_s = driver.tuning_target(target), parse_time(budget, "--budget")
    step = driver.step_of_run(earlier) if earlier else Step(step_ms) if step_ms else None
    if subject.script:
        how_far = "its first training batch" if step else f"{REAL_STEPS} training steps"
        tell(
            f"{subject.name} runs once with its writes thrown away, up to {how_far}; "
            f"then only its loader runs, for about {duration(budget_s)} at most."
        )
    with progress_bar(sys.stderr, "Timing") as on_progress:
        tuning = driver.tune(subject, Request(step, budget_s, batches, keep_order), on_progress, pick)
    if subject.script and step_ms is None and not tuning.keep:
        tuning = driver.on_real_steps(tuning, Runner(script_command(target), budget_s, False, tell))
    if as_json:
        print(to_json(tuning))
    else:
        show(sys.stdout, tuning_document(tuning))
    if html:
        save_page(html, tuning_document(tuning))
