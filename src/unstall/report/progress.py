"""The progress of a measurement."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import IO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from unstall.report.console import make_console

_REDRAWS_A_SECOND = 4  # drawing competes with the loader for a core


@contextlib.contextmanager
def progress_bar(file: IO[str], label: str = "Loading") -> Iterator[Callable[[int, int], None]]:
    """Shown on a terminal only, and from the first batch on: until then the target's own output has the screen."""
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=make_console(file), transient=True, refresh_per_second=_REDRAWS_A_SECOND)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if file.isatty():
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
