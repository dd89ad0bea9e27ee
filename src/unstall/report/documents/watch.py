"""A running job at one moment: as a screen, and as plain lines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import named
from unstall.analysis.rank import RankOverview
from unstall.analysis.recent import since_last_step, steps_so_far, worker_paces
from unstall.report import cells
from unstall.report.document import Document, Headline, Paragraph, Part, Problem, Row, Section, Table, Tone
from unstall.report.labels import MODEL, category_label
from unstall.report.sections.failures import failure_headline
from unstall.report.sections.findings import at_line, fix_paragraph, gain_of, hazards, loss_of, nothing_found, source_of
from unstall.report.sections.shares import share_bars, throughput, waiting
from unstall.results.report import Report
from unstall.wording import counted, duration, percent

ROWS_SHOWN = 16
FEWEST_ROWS = 4
OTHER_LINES = 18  # of a screen, beside its warnings, bars and rows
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


def watch_document(view: View, height: int | None = None) -> Document:
    """Tables are cut to their most telling rows, to fit `height` where that can be done."""
    job, report = view.job, view.report
    if job is None or report is None:
        return Document(Headline(view.state))
    alarms = [Paragraph(failure_headline(report.failure, report.ranks), Tone.ERROR)] if report.failure else []
    alarms += [Paragraph(warning, Tone.WARNING) for warning in _warnings(job, report)]
    bars = share_bars(report, LABEL_WIDTH)
    taken = OTHER_LINES + len(alarms) + (len(bars.bars) if bars else 0)
    progress = Paragraph(f"Step {_step(job):,}: {_rates(report)}", Tone.STRONG)
    return Document(
        Headline(waiting(report, f"the last {duration(report.loop_s)}")),
        report.run,
        lead=[progress, Paragraph(f"{report.run}: {view.state}", Tone.DIM), *alarms],
        summary=[bars] if bars else [],
        verdict=[_first_finding(report)],
        details=list(_tables(job, 2 * ROWS_SHOWN if height is None else max(2 * FEWEST_ROWS, height - taken))),
    )


def _first_finding(report: Report) -> Section | Problem:
    if not report.findings:
        return Section(nothing_found(report))
    found = report.findings[0]
    parts: list[Part] = [*source_of(found), fix_paragraph(found.fix)]
    return Problem(Problem.Kind.FINDING, found.title, parts, loss_of(found, report), gain_of(found))


def _tables(job: Job, room: int) -> Iterator[Section]:
    ranks = sorted(job.ranks, key=_own_waiting, reverse=True) if len(job.ranks) > 1 else []
    paces = [pace for rank in job.detailed for pace in worker_paces(rank)]
    rank_rows = min(len(ranks), max(room // 2, room - len(paces)))
    if ranks:
        rows = [_rank_row(rank) for rank in sorted(ranks[:rank_rows], key=lambda rank: rank.number)]
        table = Table(["rank", "host", "step", "steps/s", "waiting", "mostly for"], rows)
        yield _with_rest(table, len(ranks), "rank", "less waiting of their own")
    if paces:
        busiest = set(sorted(paces, key=lambda pace: -pace.busy_share)[: room - rank_rows])
        rows = [
            (
                (f"rank {pace.rank} " if ranks else "") + f"{_cut(pace.loader)} {pace.index}",
                cells.figure(pace.batches_per_s),
                *map(cells.percent, (pace.busy_share, pace.on_cpu_share)),
                cells.NOTHING if pace.slowest_batch_s is None else cells.duration(pace.slowest_batch_s),
            )
            for pace in paces
            if pace in busiest
        ]
        table = Table(["worker", "batches/s", "busy", "on CPU", "slowest batch"], rows)
        yield _with_rest(table, len(paces), "worker", "less to do")


def _with_rest(table: Table, total: int, noun: str, reason: str) -> Section:
    rest = total - len(table.rows)
    more = [Paragraph(f"  ...and {counted(rest, 'more ' + noun)}, with {reason}", Tone.DIM)] if rest else []
    return Section("", [table, *more])


def status_line(view: View) -> str:
    job, report = view.job, view.report
    if job is None or report is None:
        return view.state
    bars = share_bars(report)
    waits = ", ".join([f"{bar.label} {bar.share}" for bar in bars.bars if bar.colour != MODEL][:3]) if bars else ""
    parts = [f"step {_step(job):,}", _rates(report), f"waiting {percent(report.waiting_share)}"]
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
    return f"Finding: {found.title}{at_line(found)}. Fix: {found.fix}"


def _rates(report: Report) -> str:
    return ", ".join(map(str, throughput(report)))


def _step(job: Job) -> int:
    return max(map(steps_so_far, job.ranks))


def _warnings(job: Job, report: Report) -> Iterator[str]:
    running = [rank for rank in job.ranks if not rank.process.ended]
    pause = max(map(since_last_step, running), default=0)
    if report.hang:
        yield f"No step for {duration(report.hang.stalled_s)}: {report.hang.likely_cause}"
    elif pause >= max(STUCK_S, STUCK_STEPS * (report.step_ms.p50 / 1000 if report.step_ms else 0)):
        yield f"No step for {duration(pause)}"
    yield from (f"Hazard: {hazard.title}" for hazard in hazards(report))
    yield from job.damage[:1]


def _own_waiting(rank: RankOverview) -> float:
    return rank.own_lost_s / rank.loop_s


def _rank_row(rank: RankOverview) -> Row:
    category, lost = max(named(rank.lost).items(), key=lambda item: item[1])
    return [
        str(rank.number),
        _cut(rank.process.host),
        cells.amount(steps_so_far(rank)),
        cells.figure(rank.step_count / rank.loop_s),
        cells.percent(rank.lost_s / rank.loop_s if rank.is_timed else None),
        category_label(category) if lost else "-",
    ]


def _cut(name: str, length: int = 18) -> str:
    return name if len(name) <= length else name[: length - 3] + "..."
