"""Arguments that several commands share."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from unstall.errors import UnstallError

RunFolder = Annotated[
    Path | None, typer.Argument(metavar="[RUN]", help="A run's folder. By default, the latest under .unstall/.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="[LOADER:]NAME=VALUE", help="A DataLoader setting, for all loaders or one."),
]
# Our options come first; all that follows the script is the script's.
STOP_AT_THE_SCRIPT = {"allow_interspersed_args": False}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def parse_time(text: str, option: str) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(s|m|min|h|)\s*", text)
    if not found or not float(found[1]):
        raise UnstallError(f"{option} takes a time such as 30s, 5m or 1h, not {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]


def check_positive(value: float | None, option: str) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UnstallError(f"{option} must be a number above zero, not {value}.")
