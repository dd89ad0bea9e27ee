from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from unstall.cli.options import RunFolder
from unstall.render.exports import FORMATS, check_format, write_export

_FORMAT_HELP = " ".join(f"{name}: {what}." for name, what in FORMATS.items())


def export(
    name: Annotated[str, typer.Option("--format", metavar="|".join(FORMATS), help=_FORMAT_HELP, show_default=False)],
    out: Annotated[Path, typer.Option(metavar="PATH", help="Where to write it.", show_default=False)],
    run: RunFolder = None,
) -> None:
    """Write a run in another tool's format.

    \b
    Example:
      unstall export --format graph --out graph.txt
    """
    from unstall.analysis.job import analyse
    from unstall.api.runs import load
    from unstall.render.console import tell
    from unstall.store.reader import read_run

    check_format(name)
    write_export(analyse(read_run(load(run).path)), name, out)
    tell(f"wrote {out}")
