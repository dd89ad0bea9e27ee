"""The `unstall` command."""

from __future__ import annotations

import importlib
import sys

import typer

from unstall.cli.options import STOP_AT_THE_SCRIPT
from unstall.errors import UnstallError
from unstall.render.console import tell

# Each is the function of that name in the module of that name.
COMMANDS = ("run", "report", "whatif", "tune", "compare", "loader", "bench", "watch", "export", "demo")
_TAKE_A_SCRIPT = ("run", "tune", "loader", "bench")

app = typer.Typer(
    help="Find out why PyTorch training is waiting, at which line, what to change and how much that will give.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    _command = getattr(importlib.import_module(f"unstall.cli.{_name}"), _name)
    app.command(context_settings=STOP_AT_THE_SCRIPT if _name in _TAKE_A_SCRIPT else None)(_command)


def main() -> None:
    try:
        app(prog_name="unstall")
    except UnstallError as error:
        tell(str(error))
        sys.exit(2)
