from __future__ import annotations

import sys

from unstall.cli.options import AsJson, RunFolder


def report(run: RunFolder = None, as_json: AsJson = False) -> None:
    """Explain a finished, killed or still running run.

    \b
    Example:
      unstall report --json > report.json
    """
    from unstall.api.runs import load
    from unstall.render.json import to_json
    from unstall.render.report import print_report

    result = load(run).report()
    if as_json:
        print(to_json(result))
    else:
        print_report(result, sys.stdout, in_full=True)
