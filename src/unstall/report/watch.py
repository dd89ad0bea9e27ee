"""A running job at one moment: as a screen, and as plain lines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import RenderableType

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import named
from unstall.analysis.rank import RankOverview
from unstall.analysis.recent import since_last_step, steps_so_far, worker_paces
from unstall.report.console import indented, plain, table
from unstall.report.failure import failure_headline
from unstall.report.findings import listed_hazards, loss_of, nothing_found
from unstall.report.lines import line_text, place_of
from unstall.report.shares import category_label, shares_of, throughput, waiting
from unstall.report.verdict import bars
from unstall.results.report import Report
from unstall.wording import counted, duration, figure, percent, speedup

ROWS_SHOWN = 16
FEWEST_ROWS = 4
LABEL_WIDTH = 20  # fixed, so that the bars keep their place from one screen to the next
# A pause is worth a warning when it is this long, and this many usual steps.
STUCK_S, STUCK_STEPS = 10, 10


@dataclass(frozen=True)
class View:
    """With no job yet, `state` says why."""

    state: str
    has_ended: bool = False
    job: Job | None = None
    report: Report | None = None  # of the window


def screen(view: View, ascii_only: bool, height: int | None = None) -> Iterator[RenderableType]:
    """Tables are cut to their most telling rows, to fit `height` where that can be done."""
    job, report = view.job, view.report
    if job is None or report is None:
        yield plain(view.state)
        return
    yield plain(f"{report.run}: {view.state}", "dim")
    if report.failure:
        yield plain(failure_headline(report.failure, report.ranks), "bold red")
    yield plain(f"Step {_step(job):,}: {throughput(report)}", "bold")
    yield plain(waiting(report, f"the last {duration(report.loop_s)}"), "bold")
    warnings = (plain(warning, "bold yellow") for warning in _warnings(job, report))
    above: list[RenderableType] = [*warnings, *bars(report, ascii_only, LABEL_WIDTH), "", *_finding(report)]
    yield from above
    ranks = sorted(job.ranks, key=_own_waiting, reverse=True) if len(job.ranks) > 1 else []
    paces = [pace for rank in job.detailed for pace in worker_paces(rank)]
    room = 2 * ROWS_SHOWN if height is None else max(2 * FEWEST_ROWS, height - len(above) - 12)
    rank_rows = min(len(ranks), max(room // 2, room - len(paces)))
    if ranks:
        rows = [_rank_cells(rank) for rank in sorted(ranks[:rank_rows], key=lambda rank: rank.number)]
        yield from ("", table(["rank", "host", "step", "steps/s", "waiting", "mostly for"], rows, left=(0, 1, 5)))
        yield from _more(len(ranks) - rank_rows, "rank", "less waiting of their own")
    if paces:
        busiest = set(sorted(paces, key=lambda pace: -pace.busy_share)[: room - rank_rows])
        rows = [
            [
                (f"rank {pace.rank} " if ranks else "") + f"{_cut(pace.loader)} {pace.index}",
                figure(pace.batches_per_s),
                *map(percent, (pace.busy_share, pace.on_cpu_share)),
                "-" if pace.slowest_batch_s is None else duration(pace.slowest_batch_s),
            ]
            for pace in paces
            if pace in busiest
        ]
        yield from ("", table(["worker", "batches/s", "busy", "on CPU", "slowest batch"], rows))
        yield from _more(len(paces) - len(rows), "worker", "less to do")


def status_line(view: View) -> str:
    job, report = view.job, view.report
    if job is None or report is None:
        return view.state
    waits = ", ".join(f"{each.label} {percent(each.share)}" for each in shares_of(report)[1:4])
    parts = [f"step {_step(job):,}", throughput(report), f"waiting {percent(report.waiting_share)}"]
    parts[-1] += f" ({waits})" * bool(waits) if job.is_timed else f" ({report.device} cannot be timed)"
    if len(job.ranks) > 1 and job.is_timed:
        worst = max(job.ranks, key=_own_waiting)
        parts.append(f"rank {worst.number} waits most for itself ({percent(_own_waiting(worst))})")
    failure = [failure_headline(report.failure, report.ranks)] if report.failure else []
    return "; ".join([*failure, *parts, *_warnings(job, report), view.state])


def finding_line(report: Report) -> str:
    if not report.findings:
        return nothing_found(report)
    found = report.findings[0]
    return f"Finding: {found.title}{f', at {place_of(found.where)}' if found.where else ''}. Fix: {found.fix}"


def _step(job: Job) -> int:
    return max(map(steps_so_far, job.ranks))


def _warnings(job: Job, report: Report) -> Iterator[str]:
    running = [rank for rank in job.ranks if not rank.process.ended]
    pause = max(map(since_last_step, running), default=0)
    if report.hang:
        yield f"No step for {duration(report.hang.stalled_s)}: {report.hang.likely_cause}"
    elif pause >= max(STUCK_S, STUCK_STEPS * (report.step_ms.p50 / 1000 if report.step_ms else 0)):
        yield f"No step for {duration(pause)}"
    yield from (f"Hazard: {hazard.title}" for hazard in listed_hazards(report))
    yield from job.damage[:1]


def _finding(report: Report) -> Iterator[RenderableType]:
    if not report.findings:
        yield plain(nothing_found(report))
        return
    found = report.findings[0]
    yield plain(f"{found.title}: ", "bold") + plain(loss_of(found, report), "bold yellow")
    if found.where:
        yield indented(line_text(found.where), 2, "cyan")
    gain = f" Predicted: {speedup(found.speedup, found.low, found.high)}" if found.speedup else ""
    yield indented(f"Fix: {found.fix.rstrip('.')}.{gain}", 2, "green")


def _own_waiting(rank: RankOverview) -> float:
    return rank.own_lost_s / rank.loop_s


def _rank_cells(rank: RankOverview) -> list[str]:
    category, lost = max(named(rank.lost).items(), key=lambda item: item[1])
    return [
        str(rank.number),
        _cut(rank.process.host),
        f"{steps_so_far(rank):,}",
        figure(rank.step_count / rank.loop_s),
        percent(rank.lost_s / rank.loop_s if rank.is_timed else None),
        category_label(category) if lost else "-",
    ]


def _more(count: int, noun: str, reason: str) -> Iterator[RenderableType]:
    if count:
        yield indented(f"...and {counted(count, 'more ' + noun)}, with {reason}", style="dim")


def _cut(name: str, length: int = 18) -> str:
    return name if len(name) <= length else name[: length - 3] + "..."
