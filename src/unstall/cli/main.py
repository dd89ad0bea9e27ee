"""The `unstall` command."""

from __future__ import annotations

import importlib
import sys
from typing import Annotated

import typer

from unstall.cli.help import Command
from unstall.errors import UnstallError
from unstall.report.renderers.terminal import tell

# Each is the function of that name in the module of that name, but for the one that Python reserves.
COMMANDS = ("run", "report", "try", "whatif", "compare", "tune", "loader", "bench", "watch", "export", "demo")
_TAKE_A_SCRIPT = ("run", "try", "tune", "loader", "bench")
# Our options come first; all that follows the script is the script's.
_STOP_AT_THE_SCRIPT = {"allow_interspersed_args": False}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in COMMANDS:
    _own = "trial" if _name == "try" else _name
    _command = getattr(importlib.import_module(f"unstall.cli.{_own}"), _own)
    app.command(_name, cls=Command, context_settings=_STOP_AT_THE_SCRIPT if _name in _TAKE_A_SCRIPT else None)(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"unstall {version('unstall')}")
        raise typer.Exit


@app.callback()
def _unstall(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Find out why PyTorch training is waiting, at which line, what to change and how much that will give.

    \b
    Examples:
      unstall run train.py
      unstall try train.py
      unstall demo
    """


def main() -> None:
    try:
        app(prog_name="unstall")
    except UnstallError as error:
        tell(str(error))
        sys.exit(2)
    except OSError as error:
        if error.filename is None:
            raise
        tell(f"Cannot use {error.filename}: {error.strerror}.")
        sys.exit(2)
