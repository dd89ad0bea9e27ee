from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import AsJson, Force, Pick, Settings, Target, trace_options
from unstall.cli.pages import HtmlFile, save_page
from unstall.errors import UnstallError


def loader(
    target: Target,
    batches: Annotated[int | None, typer.Option(metavar="N", help="Batches to measure; by default about 100.")] = None,
    warmup: Annotated[int | None, typer.Option(metavar="N", help="Batches before those; by default about 5.")] = None,
    step_ms: Annotated[
        float | None, typer.Option(metavar="MS", help="Simulate a step this long, for utilisation and findings.")
    ] = None,
    settings: Settings = None,
    force: Force = False,
    pick: Pick = None,
    describe: Annotated[
        str | None, typer.Option(metavar="[MODULE:]FUNCTION", help="Tells what a batch holds: samples, tokens, tags...")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seed Python, numpy, torch and the samplers.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the recording in this folder.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Run torch.profiler over a few batches first.")] = False,
    trace_wait: Annotated[int | None, typer.Option(metavar="N", help="Batches before a trace (2).")] = None,
    trace_warmup: Annotated[int | None, typer.Option(metavar="N", help="Batches to warm it up (2).")] = None,
    trace_active: Annotated[int | None, typer.Option(metavar="N", help="Batches in it (5).")] = None,
    trace_repeat: Annotated[int | None, typer.Option(metavar="N", help="How many traces (1).")] = None,
    html: HtmlFile = None,
    as_json: AsJson = False,
) -> None:
    """Profile a loader alone, with no model.

    \b
    Examples:
      unstall loader train.py --config small.yaml
      unstall loader --step-ms 40 --set num_workers=8 data:make_loader
    """
    from unstall.capture.options import Options
    from unstall.experiments.harness.target import parse_target
    from unstall.experiments.loader.driver import profile_loader
    from unstall.experiments.loader.messages import Request
    from unstall.report.documents.loader import profile_document
    from unstall.report.json import to_json
    from unstall.report.renderers.terminal import progress_bar, show
    from unstall.settings import parse_settings

    subject, request = parse_target(target), Request(batches, warmup, step_ms, seed, describe)
    parsed = parse_settings(settings or [])
    if other := next((setting for setting in parsed if not setting.is_for_loaders), None):
        raise UnstallError(f"{other} is not a loader's setting: measure it with `unstall try`.")
    changes = list(map(str, parsed))
    tracing = trace_options(trace, wait=trace_wait, warmup=trace_warmup, active=trace_active, repeat=trace_repeat)
    options = Options(str(out or ""), settings=changes, force=force, **tracing)
    with progress_bar(sys.stderr) as on_progress:
        profile = profile_loader(subject, request, options, on_progress, pick)
    if as_json:
        print(to_json(profile))
    else:
        show(sys.stdout, profile_document(profile))
    if html:
        save_page(html, profile_document(profile))
    if profile.error is not None:
        raise typer.Exit(1)
