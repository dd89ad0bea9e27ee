from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import parse_time


def watch(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run's folder. By default, the latest run.")
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Between updates; by default 1s on a terminal, else 10s.")
    ] = None,
    window: Annotated[str, typer.Option(metavar="TIME", help="The figures cover this much of the past.")] = "2m",
    once: Annotated[bool, typer.Option("--once", help="Print the view once and leave.")] = False,
) -> None:
    """Follow a running job from another shell, until it ends.

    \b
    Examples:
      unstall watch
      unstall watch --every 1m --window 10m runs/big >> progress.log
    """
    from unstall.api.runs import load
    from unstall.report.live import show_lines, show_live, show_once, views
    from unstall.sources.recorded.live import LiveRun

    can_redraw = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    every_s = parse_time(every or ("1s" if can_redraw else "10s"), "--every")
    series = views(LiveRun(load(run).path, parse_time(window, "--window")), every_s)
    with contextlib.suppress(KeyboardInterrupt):
        if once:
            show_once(next(series), sys.stdout)
        else:
            (show_live if can_redraw else show_lines)(series, sys.stdout)
