"""The `unstall` command."""

from __future__ import annotations

import sys

import typer

from unstall.errors import UnstallError
from unstall.render.console import make_console, plain

app = typer.Typer(
    help="Find out why PyTorch training is waiting, at which line, what to change and how much that will give.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    try:
        app(prog_name="unstall")
    except UnstallError as error:
        make_console(sys.stderr).print(plain(f"unstall: {error}"), soft_wrap=True)
        sys.exit(2)
