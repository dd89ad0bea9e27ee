"""The `unstall` command."""

from __future__ import annotations

import sys

import typer

from unstall.cli.bench import bench
from unstall.cli.options import STOP_AT_THE_SCRIPT
from unstall.cli.report import report
from unstall.cli.run import run
from unstall.errors import UnstallError
from unstall.render.console import tell

app = typer.Typer(
    help="Find out why PyTorch training is waiting, at which line, what to change and how much that will give.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=STOP_AT_THE_SCRIPT)(run)
app.command()(report)
app.command(context_settings=STOP_AT_THE_SCRIPT)(bench)


def main() -> None:
    try:
        app(prog_name="unstall")
    except UnstallError as error:
        tell(str(error))
        sys.exit(2)
