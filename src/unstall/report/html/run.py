"""A run's page."""

from __future__ import annotations

import os
import shlex
import time

from unstall.analysis.job import Job
from unstall.analysis.loop.stalls import longest_waits, worst_stalls
from unstall.analysis.ranks.clock import JobClock
from unstall.report.blocks import blocks_of
from unstall.report.cost import Cost
from unstall.report.details import details
from unstall.report.failure import failure_text
from unstall.report.hang import hang_text
from unstall.report.html.charts.distributions import distributions
from unstall.report.html.charts.epochs import epoch_boundaries
from unstall.report.html.charts.flame import flame_graph
from unstall.report.html.charts.layers import layer_times
from unstall.report.html.charts.ranks import rank_heat_map
from unstall.report.html.charts.resources import resources
from unstall.report.html.charts.stalls import stall_timelines
from unstall.report.html.charts.utilisation import SLICES, utilisation
from unstall.report.html.charts.workers import worker_curve
from unstall.report.html.figures import Section
from unstall.report.html.page import render_page
from unstall.report.shares import lost_of_loop, rates_of, shares_of, waiting
from unstall.results.report import Report
from unstall.wording import percent

STALLS_SHOWN = 6


def run_page(job: Job, report: Report, gpu_hour_cost: float | None = None) -> str:
    cost = None if gpu_hour_cost is None else Cost(report, gpu_hour_cost)
    clock = JobClock(job)
    sections = [
        *(_lost_time(job, clock) if job.is_timed else []),
        epoch_boundaries(report),
        worker_curve(job, report) if job.is_timed else None,
        distributions(job),
        layer_times(report),
        resources(job, clock),
    ]
    subject = _subject(report)
    return render_page(
        "run.html",
        f"Waiting {percent(report.waiting_share)}: {subject}",
        sections,
        subject=subject,
        date=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(clock.unix_start)) if clock.unix_start > 1e6 else "",
        report=report,
        shares=shares_of(report),
        rates=rates_of(report),
        cost=cost,
        headline=waiting(report),
        lost=lost_of_loop(report),
        failure=blocks_of(failure_text(report.failure, report.ranks)) if report.failure else [],
        hang=blocks_of(hang_text(report.hang)) if report.hang else [],
        blocks=blocks_of(details(report)),
    )


def _lost_time(job: Job, clock: JobClock) -> list[Section | None]:
    waits = longest_waits(job, clock, SLICES)
    stalls = worst_stalls(job, clock, waits, STALLS_SHOWN)
    return [
        utilisation(job, clock, waits, list(stalls)),
        stall_timelines(list(stalls.values()), clock, len(job.ranks) > 1),
        rank_heat_map(job, clock),
        flame_graph(job),
    ]


def _subject(report: Report) -> str:
    if not report.command:
        return os.path.basename(report.run)
    return shlex.join([os.path.basename(report.command[0]), *report.command[1:]])
