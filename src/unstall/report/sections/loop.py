"""The loop's tables: host time, steps and the hottest lines."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.report import cells
from unstall.report.document import Paragraph, Part, Row, Section, Table, group_label
from unstall.report.labels import source_line
from unstall.results.report import Report
from unstall.wording import counted, duration, ranks_named

LINES_SHOWN = 3
OUTSIDE_LINES_SHOWN = 5
SMALLEST_SHARE_WITH_LINES = 0.01


def loop_sections(report: Report) -> Iterator[Section]:
    mean = f", mean of {report.ranks:,} ranks" if report.ranks > 1 else ""
    yield Section(f"Host time ({report.device}{mean})", list(_host_time(report)))
    yield Section("Steps", list(_steps(report)))
    if (lines := _hottest_lines(report)).rows:
        yield Section("Hottest lines" + f" ({mean.removeprefix(', ')})" * bool(mean), [lines])
    outside: list[Row] = [
        (group_label(name, number), cells.duration(each.time_s), str(source_line(each.where)))
        for name, own in (("start-up", report.startup), ("shutdown", report.shutdown))
        for number, each in enumerate(own[:OUTSIDE_LINES_SHOWN])
        if each.time_s >= SMALLEST_SHARE_WITH_LINES * report.loop_s
    ]
    if outside:
        yield Section("Lines outside the loop", [Table(["", "time", "line"], outside)])


def _host_time(report: Report) -> Iterator[Part]:
    times = [
        (name, each, report.lost[name] if report.lost else None) for name, each in report.ledger.items() if each > 0
    ]
    rows = [
        (name, cells.duration(seconds), cells.percent(seconds / report.loop_s), cells.duration(lost))
        for name, seconds, lost in [*times, ("loop", report.loop_s, report.lost_s)]
    ]
    yield Table(["category", "host time", "share", "device idle"], rows)
    if report.startup_s is not None:
        yield Paragraph(
            f"Outside the loop: start-up {duration(report.startup_s)}, shutdown {duration(report.shutdown_s)}"
        )


def whose_steps(report: Report) -> tuple[str, str]:
    """The ranks that `step_ms` covers, and those that `wait_ms` does. A job of one rank needs no such label."""
    if not report.by_rank:
        return "", ""
    lead = max(report.by_rank, key=lambda each: each.steps)
    return ranks_named([lead.rank]), ranks_named(sorted(device.rank for device in report.devices))


def _steps(report: Report) -> Iterator[Part]:
    counts = (
        f"{report.train_steps:,} training, {report.eval_steps:,} evaluation; "
        f"{counted(report.updates, 'optimizer update')}; {counted(report.pulls, 'batch', 'batches')} loaded"
    )
    of_steps, of_waits = (f" ({ranks})" if ranks else "" for ranks in whose_steps(report))
    spreads = {f"step{of_steps}": report.step_ms, f"lost in a step{of_waits}": report.wait_ms}
    rows: list[Row] = [
        (name, *map(cells.milliseconds, vars(spread).values())) for name, spread in spreads.items() if spread
    ]
    yield Table(["", "mean", "p50", "p90", "p95", "p99", "max"], rows, counts)
    if report.probed_steps:
        yield Paragraph(f"Left out of these times: {counted(report.probed_steps, 'profiled step')}")


def _hottest_lines(report: Report) -> Table:
    lost = report.lost or {}
    rows: list[Row] = [
        (
            group_label(category, number),
            *map(cells.duration, (hot.lost_s, hot.on_cpu_s, hot.blocked_s)),
            str(source_line(hot.where)),
        )
        for category in sorted(lost, key=lambda category: -lost[category])
        if lost[category] >= SMALLEST_SHARE_WITH_LINES * report.loop_s
        for number, hot in enumerate(report.lines.get(category, [])[:LINES_SHOWN])
    ]
    if report.is_traced:  # a trace cannot tell whether the host was computing
        return Table(["category", "lost", "call"], [[*row[:2], row[-1]] for row in rows])
    return Table(["category", "lost", "on CPU", "blocked", "line"], rows)
