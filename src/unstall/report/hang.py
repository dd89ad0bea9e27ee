"""A hang as text: the likely cause, and where every rank and worker stands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.ranks.hang import Doing, ProcessState
from unstall.report.console import indented, plain
from unstall.report.lines import line_text
from unstall.results.hang import Hang
from unstall.timeline.stacks import Line
from unstall.wording import counted, duration, ranks_named

GROUPS_SHOWN = 24
LIBRARY_LINES, USERS_LINES = 2, 4
THREADS_SHOWN = 3


def hang_text(hang: Hang) -> Iterator[RenderableType]:
    yield plain(f"No step has finished for {duration(hang.stalled_s)}", "bold red")
    yield indented(f"Likely cause: {hang.likely_cause}")
    yield indented(f"Fix: {hang.fix}", style="green")
    groups = _groups_of(hang)
    for group in groups[:GROUPS_SHOWN]:
        first = group[0]
        yield ""
        yield indented(f"{_who(group)}: {_doing(first)}", style="bold")
        if first.doing != Doing.IDLE:
            yield from (indented(text, 4) for text in _stack_lines(first.stack or []))
            for stack in (first.other_threads or [])[:THREADS_SHOWN]:
                yield from (indented(f"another thread: {text}", 4, "dim") for text in _stack_lines(stack)[-1:])
    if left_out := len(groups[GROUPS_SHOWN:]):
        yield indented(f"{counted(left_out, 'more group')} of processes are in `unstall report --json`.")


def _groups_of(hang: Hang) -> list[list[ProcessState]]:
    """Processes that stand in the same place."""
    groups = defaultdict(list)
    for each in hang.processes:
        groups[each.loader, each.doing, each.where].append(each)
    return list(groups.values())


def _who(group: list[ProcessState]) -> str:
    ranks = ranks_named(sorted({each.rank for each in group}))
    pid = f" (process {group[0].pid})" if len(group) == 1 else ""
    return (
        ranks.capitalize() + pid
        if group[0].loader is None
        else f"{counted(len(group), 'worker')} of {group[0].loader}, {ranks}{pid}"
    )


def _doing(process: ProcessState) -> str:
    return process.doing + (f" for {duration(process.for_s)}" if process.for_s else "")


def _stack_lines(stack: list[Line]) -> list[str]:
    """The innermost library lines, then the user's."""
    library = [line for line in stack[:LIBRARY_LINES] if not line.is_users]
    users = [line for line in stack if line.is_users][:USERS_LINES]
    return [line_text(line) for line in sorted({*library, *users}, key=stack.index)]
