"""A run in other tools' formats.

Each is a module, imported when it is asked for, with a function `write(job, out)` that returns the files written.
One that can cover a part of the run also takes the `steps`.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from unstall.errors import UnstallError

if TYPE_CHECKING:
    from unstall.analysis.job import Job


class Format(NamedTuple):
    what: str
    takes_steps: bool = False


# By the module's name.
FORMATS = {
    "trace": Format("every process on a timeline, for Perfetto", takes_steps=True),
    "speedscope": Format("stacks, of lost time and of all time"),
    "graph": Format("the layers and their costs, as PipeDream's graph.txt (needs a run with --layers)"),
    "csv": Format("a table of steps and one of batches", takes_steps=True),
    "parquet": Format("the same tables (needs pyarrow)", takes_steps=True),
}


def check_format(name: str, steps: str | None = None) -> None:
    if name not in FORMATS:
        raise UnstallError(f"There is no format {name!r}: --format takes {', '.join(FORMATS)}.")
    if steps is not None and not FORMATS[name].takes_steps:
        able = ", ".join(other for other, each in FORMATS.items() if each.takes_steps)
        raise UnstallError(f"The {name} format always covers the whole run: --steps goes with {able}.")


def write_export(job: Job, name: str, out: Path, steps: str | None = None) -> list[Path]:
    from unstall.analysis.step_range import StepRange

    check_format(name, steps)
    chosen = StepRange() if steps is None else StepRange.parse(steps)
    chosen.check(job)
    write = importlib.import_module(f"{__name__}.{name}").write
    try:
        written: list[Path] = write(job, out, chosen) if FORMATS[name].takes_steps else write(job, out)
    except OSError as error:
        raise UnstallError(f"Cannot write {out}: {error.strerror}.") from None
    return written
