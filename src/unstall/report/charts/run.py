"""The charts of a run, in the page's order."""

from __future__ import annotations

from unstall.analysis.job import Job
from unstall.analysis.loop.slices import lost_by_rank
from unstall.analysis.loop.stalls import longest_waits, worst_stalls
from unstall.analysis.ranks.clock import JobClock
from unstall.report.charts.distributions import distributions
from unstall.report.charts.epochs import epoch_boundaries
from unstall.report.charts.flame import flame_graph
from unstall.report.charts.layers import layer_times
from unstall.report.charts.ranks import heat_map_edges, rank_heat_map
from unstall.report.charts.resources import resources
from unstall.report.charts.stalls import stall_timelines
from unstall.report.charts.steps import step_timelines
from unstall.report.charts.utilisation import SLICES, utilisation, utilisation_edges
from unstall.report.charts.workers import worker_curve
from unstall.report.document import ChartGroup
from unstall.results.report import Report

STALLS_SHOWN = 6


def run_charts(job: Job, report: Report, clock: JobClock) -> list[ChartGroup | None]:
    return [
        step_timelines(job.lead),
        *(_lost_time(job, clock) if job.is_timed else []),
        epoch_boundaries(report),
        worker_curve(job, report) if job.is_timed else None,
        distributions(job, report),
        layer_times(report),
        resources(job, clock),
    ]


def _lost_time(job: Job, clock: JobClock) -> list[ChartGroup | None]:
    """A large job's ranks are read twice here: for the longest waits, then for the slices, which are cut at those."""
    waits = longest_waits(job, clock, SLICES)
    stalls = worst_stalls(job, clock, waits, STALLS_SHOWN)
    fine, coarse = lost_by_rank(job, clock, utilisation_edges(job.lead, clock, waits), heat_map_edges(job.lead, clock))
    return [
        utilisation(job, clock, fine, waits, list(stalls)),
        stall_timelines(job, list(stalls.values()), clock),
        rank_heat_map(job, clock, coarse),
        flame_graph(job),
    ]
