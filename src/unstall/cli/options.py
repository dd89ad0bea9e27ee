"""Arguments that several commands share."""

from __future__ import annotations

import math
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from unstall.errors import UnstallError

RunFolders = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[RUN]...", help="A run's folder, one from each host, or traces. By default, the latest run."
    ),
]
Job = Annotated[
    list[str],
    typer.Argument(metavar="SCRIPT [ARGS]...", help="Or `-- COMMAND...`, for any program that starts Python."),
]
Target = Annotated[
    list[str], typer.Argument(metavar="TARGET", help="SCRIPT [ARGS], or module:factory returning the batches.")
]
Pick = Annotated[
    str | None,
    typer.Option("--loader", metavar="WHICH", help="One of a script's loaders: dataset class, number or FILE:LINE."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="[LOADER:]NAME=VALUE", help="A change with no edit, such as num_workers=4."),
]
FORCE_HELP = "Apply --set even where it could change the data."
Force = Annotated[bool, typer.Option("--force", help=FORCE_HELP)]
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_S = 365 * 24 * 3600


def parse_time(text: str, option: str) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(s|m|min|h|)\s*", text)
    if not found or not 0 < float(found[1]) * _SECONDS[found[2]] <= _LONGEST_S:
        raise UnstallError(f"{option} takes a time such as 30s, 5m or 1h, not {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]


def is_command(words: list[str]) -> bool:
    """Whether a job was given as `-- COMMAND...`, and not as a script."""
    return not words[0].endswith(".py") and sys.argv[-len(words) - 1] == "--"


def check_positive(value: float | None, option: str) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UnstallError(f"{option} must be a number above zero, not {value}.")


def trace_options(is_asked: bool, **schedule: int | None) -> dict[str, Any]:
    """Fields of the recording's options. Any part of the schedule implies `--trace`."""
    given = {f"trace_{name}": value for name, value in schedule.items() if value is not None}
    return {"trace": is_asked or bool(given), **given}
