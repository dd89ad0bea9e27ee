"""Findings and hazards as text."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from unstall.experiments.launcher.command import as_typed
from unstall.masking import MASK
from unstall.report.console import indented, plain, unbroken
from unstall.report.lines import line_text, place_of
from unstall.results.findings import Finding, Hazard
from unstall.results.report import Report
from unstall.wording import duration, percent, ranks_named, speedup

CALLERS_SHOWN = 3


def findings(report: Report, in_full: bool) -> Iterator[RenderableType]:
    for number, finding in enumerate(report.findings, 1):
        yield ""
        yield plain(f"{number}. {finding.title}: ", "bold") + plain(loss_of(finding, report), "bold yellow")
        yield from _finding(finding, report, in_full)
    if not report.findings:
        yield ""
        yield plain(nothing_found(report), "bold")
    if report.minor:
        yield ""
    for finding in report.minor:
        place = f", at {place_of(finding.where)}" if finding.where and not in_full else ""
        yield plain(f"Minor: {finding.title}: {loss_of(finding, report)}{place}", "" if in_full else "dim")
        if in_full:
            yield from _finding(finding, report, in_full)


def hazards(report: Report) -> Iterator[RenderableType]:
    for hazard in listed_hazards(report):
        yield ""
        yield plain(f"Hazard: {hazard.title}", "bold magenta")
        yield from (indented(text, 3) for text in hazard.evidence)
        yield indented(f"Fix: {hazard.fix}", 3, "green")


def listed_hazards(report: Report) -> list[Hazard]:
    """A hang is shown apart, before all else."""
    return [hazard for hazard in report.hazards if hazard.cause != "hang"]


def nothing_found(report: Report) -> str:
    if report.waiting_share is None:
        return "Causes cannot be found on this device."
    if report.is_too_short:
        return f"The loop ({duration(report.detailed_s)}) is too short to judge why it waits: record more of it."
    return f"No finding: no cause loses {percent(report.threshold)} of the loop."


def loss_of(finding: Finding, report: Report) -> str:
    ranks = f", {ranks_named(finding.ranks)}" if report.ranks > 1 else ""
    return f"{duration(finding.lost_s)} lost ({percent(finding.lost_s / report.detailed_s)}{ranks})"


def trial_command(finding: Finding, report: Report) -> str | None:
    """The command that tries the fix with no edit. There is none if a part of the job's own was masked."""
    if not finding.settings or not report.command or _is_masked(report.command):
        return None
    return shlex.join(["unstall", "run", *_trial_options(finding, report), *as_typed(report.command)])


def trial_hint(finding: Finding, report: Report) -> str | None:
    """Stands in for that command. It is a sentence, since a job would run with any placeholder that was left in."""
    if not finding.settings or not report.command or not _is_masked(report.command):
        return None
    options = shlex.join(_trial_options(finding, report))
    return f"To try it with no edit, record again with {options}. The command is left out, as part of it is masked."


def _is_masked(command: list[str]) -> bool:
    return any(MASK in word for word in command)


def _trial_options(finding: Finding, report: Report) -> list[str]:
    changed = {setting.partition("=")[0] for setting in finding.settings}
    kept = [setting for setting in report.overrides if setting.partition("=")[0] not in changed]
    return [word for setting in (*kept, *finding.settings) for word in ("--set", setting)]


def _finding(finding: Finding, report: Report, in_full: bool) -> Iterator[RenderableType]:
    if finding.where:
        yield indented(line_text(finding.where), 3, "cyan")
        callers = [line for line in finding.stack if line.is_users and line != finding.where]
        for line in callers[: CALLERS_SHOWN if in_full else 0]:
            yield indented(f"from {line_text(line)}", 5, "dim")
    yield from (indented(text, 3) for text in finding.evidence)
    yield indented(f"Fix: {finding.fix}", 3, "green")
    if finding.speedup is not None:
        yield indented(f"Predicted: {speedup(finding.speedup, finding.low, finding.high)}", 3, "green")
    if finding.side_effects:
        yield indented(f"Mind: {' '.join(finding.side_effects)}", 3, "dim")
    if command := trial_command(finding, report):
        yield unbroken(f"   Try it with no edit: {command}")
    elif hint := trial_hint(finding, report):
        yield indented(hint, 3)
