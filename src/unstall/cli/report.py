from __future__ import annotations

import sys
from typing import Annotated

import typer

from unstall.cli.options import AsJson, RunFolder


def report(
    run: RunFolder = None,
    threshold: Annotated[float, typer.Option(metavar="PERCENT", help="A finding loses this much of the loop.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Explain a finished, killed or still running run.

    \b
    Example:
      unstall report --json > report.json
    """
    from unstall.api.runs import load
    from unstall.render.json import to_json
    from unstall.render.report import print_report

    result = load(run).report(threshold / 100)
    if as_json:
        print(to_json(result))
    else:
        print_report(result, sys.stdout, in_full=True)
