"""A job that crashed, and one that hangs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from unstall.analysis.ranks.failure import Failure
from unstall.analysis.ranks.hang import Doing, ProcessState
from unstall.report.document import Paragraph, Part, Section, Source, SourceLine, Tone
from unstall.report.labels import source_line
from unstall.report.sections.findings import fix_paragraph
from unstall.results.hang import Hang
from unstall.results.wording.names import NAMES
from unstall.timeline.stacks import Line
from unstall.wording import counted, duration, ranks_named

MESSAGE_SHOWN = 300
GROUPS_SHOWN = 24
LIBRARY_LINES, USERS_LINES = 2, 4
THREADS_SHOWN = 3


def failure_headline(failure: Failure, ranks: int = 1) -> str:
    if failure.error is None:
        return (
            f"The job was ended by {failure.signal}"
            if failure.signal
            else f"The job failed with status {failure.exit_code}"
        )
    who = f"Rank {failure.rank}" if ranks > 1 else "The job"
    return f"{who} was interrupted" if failure.error == "KeyboardInterrupt" else f"{who} crashed with {failure.error}"


def failure_section(failure: Failure, ranks: int) -> Section:
    parts: list[Part] = []
    if failure.message:
        parts.append(Paragraph(failure.message[:MESSAGE_SHOWN] + "..." * (len(failure.message) > MESSAGE_SHOWN)))
    if failure.where:
        parts.append(Source(source_line(failure.where)))
    parts.append(Paragraph("What follows covers the training up to then.", Tone.DIM))
    return Section(failure_headline(failure, ranks), parts, Tone.ERROR, "failure")


def hang_section(hang: Hang) -> Section:
    """The likely cause, and where every rank and worker stands."""
    by_place = defaultdict(list)
    for each in hang.processes:
        by_place[each.loader, each.doing, each.where].append(each)
    groups = list(by_place.values())
    parts: list[Part] = [Paragraph(hang.likely_cause, label="Likely cause"), fix_paragraph(hang.fix)]
    parts += [Section(f"{_who(group)}: {_doing(group[0])}", list(_stacks(group[0]))) for group in groups[:GROUPS_SHOWN]]
    if left_out := len(groups[GROUPS_SHOWN:]):
        parts.append(Paragraph(f"{counted(left_out, 'more group')} of processes are in `unstall report --json`."))
    return Section(f"No step has finished for {duration(hang.stalled_s)}", parts, Tone.ERROR, "hang")


def _who(group: list[ProcessState]) -> str:
    ranks = ranks_named(sorted({each.rank for each in group}))
    pid = f" (process {group[0].pid})" if len(group) == 1 else ""
    return (
        ranks.capitalize() + pid
        if group[0].loader is None
        else f"{counted(len(group), 'worker')} of {group[0].loader}, {ranks}{pid}"
    )


def _doing(process: ProcessState) -> str:
    return NAMES["doing"][process.doing.name] + (f" for {duration(process.for_s)}" if process.for_s else "")


def _stacks(process: ProcessState) -> Iterator[Part]:
    if process.doing == Doing.IDLE:
        return
    if lines := _telling_lines(process.stack or []):
        yield Source(lines[0], lines[1:])
    for stack in (process.other_threads or [])[:THREADS_SHOWN]:
        yield from (Paragraph(str(line), Tone.DIM, "another thread") for line in _telling_lines(stack)[-1:])


def _telling_lines(stack: list[Line]) -> list[SourceLine]:
    """The innermost library lines, then the user's."""
    library = [line for line in stack[:LIBRARY_LINES] if not line.is_users]
    users = [line for line in stack if line.is_users][:USERS_LINES]
    return [source_line(line) for line in sorted({*library, *users}, key=stack.index)]
