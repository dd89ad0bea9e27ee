"""A summary for an issue or a pull request, in GitHub's Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator

from unstall.report.blocks import Block, Grid, blocks_of
from unstall.report.compare import comparison_text
from unstall.report.console import plain
from unstall.report.cost import Cost
from unstall.report.details import details
from unstall.report.failure import failure_text
from unstall.report.findings import listed_hazards, loss_of, nothing_found, trial_command, trial_hint
from unstall.report.hang import hang_text
from unstall.report.lines import code_of, place_of
from unstall.report.shares import lost_of_loop, shares_of, throughput, waiting
from unstall.results.compare import Comparison
from unstall.results.findings import Finding
from unstall.results.report import Report
from unstall.wording import counted, duration, percent, speedup

# GitHub takes comments of up to 65,536 characters.
LONGEST = 60_000
# An underscore inside a word starts nothing, and a URL needs its "://" or "www." whole.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~#!$]|(?<!\w)_+|_+(?!\w)|:(?=//|\w+:)|(?<=www)\.|^[-+=]")
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?: |$))")


def report_markdown(report: Report, gpu_hour_cost: float | None = None) -> str:
    counts = f"{counted(report.steps, 'step')}, {counted(report.ranks, 'rank')}, {throughput(report)}"
    rows = [[each.label, duration(each.seconds), percent(each.share)] for each in shares_of(report)]
    failure = blocks_of(failure_text(report.failure, report.ranks)) if report.failure else []
    parts = [_block(block, "##") for block in failure]
    parts += [f"## {escaped(waiting(report))}", escaped(f"{lost_of_loop(report)} on {report.device}; {counts}")]
    parts += [escaped(str(Cost(report, gpu_hour_cost)))] if gpu_hour_cost is not None else []
    parts += [_table(Grid(["", "time", "share"], [False, True, True], rows))] if rows else []
    parts += [_block(block, "###") for block in blocks_of(hang_text(report.hang))] if report.hang else []
    for number, finding in enumerate(report.findings, 1):
        parts += [f"### {number}. {escaped(finding.title)}", *_finding(finding, report)]
    parts += [] if report.findings else [nothing_found(report)]
    for hazard in listed_hazards(report):
        parts += [f"### Hazard: {escaped(hazard.title)}", escaped(" ".join(hazard.evidence)), _fix(hazard.fix)]
    parts += [escaped(f"Minor: {finding.title}: {loss_of(finding, report)}") for finding in report.minor]
    parts += [escaped(f"Note: {note}") for note in report.notes]
    parts.append("<details><summary>Details</summary>")
    room = LONGEST - sum(len(part) + 2 for part in parts)
    for block in map(_block, blocks_of(details(report))):
        if (room := room - len(block) - 2) < 0:
            parts.append("The rest is in `unstall report`.")
            break
        parts.append(block)
    return "\n\n".join([*filter(None, parts), "</details>"]) + "\n"


def comparison_markdown(comparison: Comparison) -> str:
    first, *rest = blocks_of(comparison_text(comparison))
    return "\n\n".join([_block(first, "##"), *map(_block, rest)]) + "\n"


def escaped(text: str) -> str:
    """One line that stays text. The joiner keeps an @ from calling on a person of that name."""
    line = _MARKUP.sub(lambda found: "".join("\\" + each for each in found[0]), " ".join(plain(text).plain.split()))
    return _LIST_NUMBER.sub(r"\1\\", line).replace("@", "@&#8288;")


def _fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{plain(code).plain}\n{fence}"


def _fix(text: str) -> str:
    return f"**Fix:** {escaped(text)}"


def _finding(finding: Finding, report: Report) -> Iterator[str]:
    yield f"**{loss_of(finding, report)}.** {escaped(' '.join(finding.evidence))}"
    if finding.where:
        yield _fenced(f"# {place_of(finding.where)}\n{code_of(finding.where)}", "python")
    yield _fix(finding.fix)
    if finding.speedup is not None:
        yield f"**Predicted:** {speedup(finding.speedup, finding.low, finding.high)}"
    if finding.side_effects:
        yield f"**Mind:** {escaped(' '.join(finding.side_effects))}"
    if command := trial_command(finding, report):
        yield from ("Try it with no edit:", _fenced(command, "sh"))
    elif hint := trial_hint(finding, report):
        yield escaped(hint)


def _block(block: Block, level: str = "####") -> str:
    parts = [f"{level} {escaped(block.title)}"] if block.title else []
    for part in block.parts:
        parts.append(_table(part) if isinstance(part, Grid) else (_fenced if part.is_code else escaped)(part.text))
    return "\n\n".join(parts)


def _table(grid: Grid) -> str:
    rule = ["---:" if is_figure else "---" for is_figure in grid.is_figure]
    rows = [list(map(escaped, grid.headers)), rule, *(list(map(escaped, row)) for row in grid.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
