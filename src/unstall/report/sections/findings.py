"""Findings and hazards."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from unstall.experiments.launcher.command import as_typed
from unstall.masking import MASK
from unstall.report.document import Code, Gain, Paragraph, Part, Problem, Section, Source, Tone
from unstall.report.labels import place_of, source_line
from unstall.report.sections.overview import next_steps
from unstall.report.sections.shares import Cost
from unstall.results.findings import Finding, Hazard
from unstall.results.report import Report
from unstall.wording import duration, percent, ranks_named

CALLERS_SHOWN = 3


def findings(report: Report, in_full: bool, cost: Cost | None = None) -> Iterator[Section | Problem]:
    """In brief there are no callers, and a minor finding is one line."""

    def problem(kind: Problem.Kind, title: str, finding: Finding) -> Problem:
        parts = [*source_of(finding, CALLERS_SHOWN if in_full else 0), *_evidence_and_fix(finding)]
        effects = [Paragraph(" ".join(finding.side_effects), Tone.DIM, "Side effects")] if finding.side_effects else []
        afterword = [*effects, *_trial(finding, report)]
        return Problem(kind, title, parts, loss_of(finding, report, cost), gain_of(finding), afterword)

    for number, finding in enumerate(report.findings, 1):
        yield problem(Problem.Kind.FINDING, f"{number}. {_late_ranks(finding, report)}{finding.title}", finding)
    if not report.findings:
        yield Section(nothing_found(report), list(next_steps(report)))
    if in_full:
        yield from (problem(Problem.Kind.MINOR, finding.title, finding) for finding in report.minor)
    elif report.minor:
        lines = (f"{each.title}: {loss_of(each, report, cost)}{at_line(each)}" for each in report.minor)
        yield Section("", [Paragraph(line, Tone.DIM, "Minor") for line in lines])


def _late_ranks(finding: Finding, report: Report) -> str:
    if not 0 < len(finding.ranks) < report.ranks or finding.cause == "slow_rank":  # whose title names them
        return ""
    return f"{ranks_named(finding.ranks).capitalize()} {'are' if finding.ranks[1:] else 'is'} late. "


def hazards(report: Report) -> list[Problem]:
    """But for a hang, which is shown apart, before all else."""
    listed = (hazard for hazard in report.hazards if hazard.cause != "hang")
    return [Problem(Problem.Kind.HAZARD, hazard.title, _evidence_and_fix(hazard)) for hazard in listed]


def nothing_found(report: Report) -> str:
    if report.waiting_share is None:
        return f"Causes cannot be found {'in this trace' if report.is_traced else 'on this device'}."
    if report.is_too_short:
        return f"The loop ({duration(report.detailed_s)}) is too short to judge why it waits: record more of it."
    return f"No finding: no cause loses {percent(report.threshold)} of the loop."


def loss_of(finding: Finding, report: Report, cost: Cost | None = None) -> str:
    share = finding.lost_s / report.detailed_s
    ranks = f", {ranks_named(finding.ranks)}" if report.ranks > 1 else ""
    return f"{duration(finding.lost_s)} lost{' by the whole job' * (report.ranks > 1)} ({percent(share)}{ranks})" + (
        f", {cost.a_day(share)} a day" if cost else ""
    )


def gain_of(finding: Finding) -> Gain | None:
    if finding.speedup is None:
        return None
    if finding.is_upper_bound:
        return Gain(f"at most {finding.speedup:.2f}x")
    return Gain(
        f"{finding.speedup:.2f}x", f"{finding.low:.2f}-{finding.high:.2f}" if finding.low and finding.high else ""
    )


def source_of(finding: Finding, callers: int = 0) -> list[Source]:
    if finding.where is None:
        return []
    outer = [source_line(line) for line in finding.stack if line.is_users and line != finding.where]
    return [Source(source_line(finding.where), outer[:callers])]


def at_line(finding: Finding) -> str:
    return f", at {place_of(finding.where)}" if finding.where else ""


def fix_paragraph(text: str) -> Paragraph:
    return Paragraph(text, Tone.ADVICE, "Fix")


def _evidence_and_fix(found: Finding | Hazard) -> list[Part]:
    return [*map(Paragraph, found.evidence), fix_paragraph(found.fix)]


def _trial(finding: Finding, report: Report) -> Iterator[Part]:
    """The command that measures the fix with no edit."""
    if not (finding.settings or finding.variables) or not report.command:
        return
    changed = {setting.partition("=")[0] for setting in finding.settings}
    kept = [setting for setting in report.overrides if setting.partition("=")[0] not in changed]
    words = [word for setting in (*kept, *finding.settings) for word in ("--set", setting)]
    options = shlex.join([*words, *(word for each in finding.variables.items() for word in ("--env", "=".join(each)))])
    if any(MASK in word for word in report.command):
        # A sentence stands in for it, since a job would run with any placeholder that was left in.
        yield Paragraph(f"To measure it, run the job under `unstall try {options}`. Part of its command is masked.")
    else:
        command = f"unstall try {options} {shlex.join(as_typed(report.command))}"
        yield Code(command, label="Measure it, with no edit", language="sh")
