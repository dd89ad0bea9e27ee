"""A run in other tools' formats. Each is a module with a function `write(job, out)`, imported when it is asked for."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from unstall.errors import UnstallError

if TYPE_CHECKING:
    from unstall.analysis.job import Job

# By the module's name.
FORMATS = {
    "graph": "the layers and their costs, as PipeDream's graph.txt (needs a run with --layers)",
}


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise UnstallError(f"There is no format {name!r}: --format takes {', '.join(FORMATS)}.")


def write_export(job: Job, name: str, out: Path) -> None:
    check_format(name)
    try:
        importlib.import_module(f"{__name__}.{name}").write(job, out)
    except OSError as error:
        raise UnstallError(f"Cannot write {out} ({error.strerror}): choose another path with --out.") from None
