"""A run: how much of the time training waited, on what and at which line, then the tables behind that."""

from __future__ import annotations

import dataclasses
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from unstall.analysis.job import Job
from unstall.analysis.ranks.clock import JobClock
from unstall.report.document import Code, Document, Headline, Paragraph, Section, Stat, Tone
from unstall.report.sections.counters import counter_sections
from unstall.report.sections.devices import device_sections, operator_section
from unstall.report.sections.failures import failure_section, hang_section
from unstall.report.sections.findings import findings, hazards
from unstall.report.sections.hosts import host_sections, rank_section
from unstall.report.sections.kernels import device_bars, kernel_sections, straggler_line
from unstall.report.sections.layers import layer_sections, slowest_layers
from unstall.report.sections.loaders import loader_section
from unstall.report.sections.loop import loop_sections
from unstall.report.sections.overview import overview
from unstall.report.sections.shares import Cost, share_bars, throughput, waiting
from unstall.results.report import Report
from unstall.wording import counted, duration, milliseconds, percent

_EARLIEST_DATE = 1e6  # a wall clock that shows less was never set


def run_document(report: Report, gpu_hour_cost: float | None = None, *, in_full: bool = True) -> Document:
    """In brief it is what follows a job's own output: the verdict, and the gist of `--layers` and `--trace`."""
    cost = None if gpu_hour_cost is None else Cost(report, gpu_hour_cost)
    bars = device_bars(report.devices) or share_bars(report)
    return Document(
        _headline(report, cost),
        _subject(report),
        alerts=[
            *([failure_section(report.failure, report.ranks)] if report.failure else []),
            *([hang_section(report.hang)] if report.hang else []),
        ],
        summary=[
            *([bars] if bars else []),
            *overview(report),
            *straggler_line(report),
            *([Paragraph(str(cost))] if cost else []),
        ],
        verdict=[*findings(report, in_full, cost), *hazards(report)],
        notes=[Paragraph(note, Tone.DIM, "Note") for note in report.notes],
        details=list(_details(report) if in_full else _gist(report)),
    )


def illustrated_run(job: Job, report: Report, gpu_hour_cost: float | None = None) -> Document:
    """With what only the recording itself can give: the charts and the date."""
    from unstall.report.charts.run import run_charts

    document, clock = run_document(report, gpu_hour_cost), JobClock(job)
    headline = document.headline
    if clock.unix_start > _EARLIEST_DATE:
        date = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(clock.unix_start))
        headline = dataclasses.replace(headline, origin=[*headline.origin, date])
    return dataclasses.replace(document, headline=headline, charts=lambda: run_charts(job, report, clock))


def full_report_pointer(report: Report, page: Path | None) -> Code:
    places = [*([str(page)] if page else []), f"unstall report {shlex.quote(report.run)}"]
    return Code(", or ".join(places), Tone.DIM, "Full report")


def _headline(report: Report, cost: Cost | None) -> Headline:
    share, loop = report.waiting_share, duration(report.loop_s)
    stats = list(_counts(report))
    flags = {"incomplete recording": not report.complete, f"exit code {report.exit_code}": report.exit_code}
    return Headline(
        waiting(report),
        key_figure="" if share is None else percent(share),
        is_alarming=share is not None and share >= report.threshold,
        detail=""
        if share is None
        else f"{duration(report.lost_s)} of {loop}" + " on the mean rank" * (report.ranks > 1),
        counts=[Stat(loop, "in the loop"), *stats] if share is None else stats,
        rates=[*throughput(report), *([Stat(cost.a_day(share), "lost a day")] if cost and share is not None else [])],
        conditions=[f"with --set {' '.join(report.overrides)}"] if report.overrides else [],
        origin=[f"on {report.device}"],
        flags=[flag for flag, applies in flags.items() if applies],
    )


def _counts(report: Report) -> Iterator[Stat]:
    def stat(count: int, noun: str) -> Stat:
        return Stat(*counted(count, noun).split(maxsplit=1))

    if not report.train_steps:
        yield stat(report.eval_steps, "evaluation step")
    else:
        yield stat(report.train_steps, "training step")
    if 0 < report.updates < report.train_steps:
        yield stat(report.updates, "update")
    if report.epochs is not None:
        yield stat(report.epochs, "epoch")
    if report.update_ms is not None:
        yield Stat(milliseconds(report.update_ms), "an update" if report.updates else "a step")
    yield stat(report.ranks, "rank")


def _subject(report: Report) -> str:
    if not report.command:
        return os.path.basename(report.run)
    return shlex.join([os.path.basename(report.command[0]), *report.command[1:]])


def _gist(report: Report) -> Iterator[Section]:
    if report.layer_profile:
        yield slowest_layers(report.layer_profile)
    if report.trace:
        yield operator_section(report.trace, report.run)


def _details(report: Report) -> Iterator[Section]:
    yield from kernel_sections(report)
    yield from loop_sections(report)
    if report.ranks > 1:
        yield dataclasses.replace(rank_section(report), under="ranks")
    yield from device_sections(report)
    if report.trace:
        yield operator_section(report.trace, report.run)
    if report.layer_profile:
        yield from (dataclasses.replace(each, under="layers") for each in layer_sections(report.layer_profile))
    yield from counter_sections(report)
    yield from (loader_section(loader, show_rank=report.ranks > 1) for loader in report.loaders)
    yield from host_sections(report)
