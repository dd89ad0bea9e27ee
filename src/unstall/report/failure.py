"""A job's failure as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.ranks.failure import Failure
from unstall.report.console import indented, plain
from unstall.report.lines import line_text

MESSAGE_SHOWN = 300


def failure_headline(failure: Failure, ranks: int = 1) -> str:
    if failure.error is None:
        return (
            f"The job was ended by {failure.signal}"
            if failure.signal
            else f"The job failed with status {failure.exit_code}"
        )
    who = f"Rank {failure.rank}" if ranks > 1 else "The job"
    return f"{who} was interrupted" if failure.error == "KeyboardInterrupt" else f"{who} crashed with {failure.error}"


def failure_text(failure: Failure, ranks: int) -> Iterator[RenderableType]:
    yield plain(failure_headline(failure, ranks), "bold red")
    if failure.message:
        yield indented(failure.message[:MESSAGE_SHOWN] + "..." * (len(failure.message) > MESSAGE_SHOWN))
    if failure.where:
        yield indented(line_text(failure.where), style="cyan")
    yield indented("What follows covers the training up to then.", style="dim")
