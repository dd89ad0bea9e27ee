from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import RunFolders
from unstall.report.exports import FORMATS

_FORMAT_HELP = " ".join(f"{name}: {each.what}." for name, each in FORMATS.items())


def export(
    name: Annotated[str, typer.Option("--format", metavar="NAME", help=_FORMAT_HELP)],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file; for tables, also a folder.", show_default=False)],
    run: RunFolders = None,
    steps: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Only these steps, counted from 1: 100-200, 100- or -200.")
    ] = None,
) -> None:
    """Write a run in another tool's format.

    \b
    Examples:
      unstall export --format trace --steps 100-200 --out trace.json
      unstall export --format csv --out tables
    """
    from unstall.api.runs import load
    from unstall.report.renderers.terminal import tell

    for path in load(*run or ()).export(name, out, steps=steps):
        tell(f"wrote {path}")
