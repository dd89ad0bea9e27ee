"""The tables behind the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.host.overhead import OwnCost
from unstall.analysis.host.usage import HostUse
from unstall.analysis.statistics import Spread
from unstall.report.console import heading, indented, table
from unstall.report.counter_details import counter_details
from unstall.report.device_details import device_details
from unstall.report.layer_details import layer_details, top_layers
from unstall.report.lines import line_text
from unstall.report.loader_details import loader_details
from unstall.report.rank_details import rank_details
from unstall.results.report import Report
from unstall.wording import UNKNOWN, counted, duration, figure, milliseconds, percent, size

PROCESSES_SHOWN = 8
LINES_SHOWN = 3
SMALLEST_SHARE_WITH_LINES = 0.01


def details(report: Report) -> Iterator[RenderableType]:
    yield from _ledger(report)
    yield from _steps(report)
    yield from _hottest_lines(report)
    yield from rank_details(report)
    yield from device_details(report)
    if report.layer_profile:
        yield from top_layers(report.layer_profile)
        yield from layer_details(report.layer_profile)
    yield from counter_details(report)
    for loader in report.loaders:
        yield from loader_details(loader, show_rank=report.ranks > 1)
    for host in report.hosts:
        yield from _host(host)
    if report.processes:
        rows = [
            (f"{use.role} {use.pid}", figure(use.cpu_cores), size(use.memory_bytes), _per_second(use.read_bytes_per_s))
            for use in report.processes[:PROCESSES_SHOWN]
        ]
        yield table(["process", "cores", "private memory", "reads (files, pipes, imports)"], rows)
    yield from heading("What recording cost")
    yield indented(_own_cost_text(report.own_cost))


def _own_cost_text(cost: OwnCost) -> str:
    hooks = UNKNOWN
    if cost.step_us is not None and cost.loop_share is not None:
        hooks = f"{duration(cost.step_us / 1e6)} a step, {cost.loop_share:.1%} of the loop"
    cores = UNKNOWN if cost.background_cores is None else f"{cost.background_cores:.1%} of a core"
    return f"On the training thread: {hooks}; in the background: {cores}; on disk: {size(cost.disk_bytes)}"


def _ledger(report: Report) -> Iterator[RenderableType]:
    yield from heading(f"Ledger ({report.device})")
    rows = [
        (
            name,
            duration(seconds),
            percent(seconds / report.loop_s),
            duration(report.lost[name] if report.lost else None),
        )
        for name, seconds in report.ledger.items()
        if seconds > 0
    ]
    rows.append(("loop", duration(report.loop_s), "100%", duration(report.lost_s)))
    yield table(["bucket", "host time", "share", "device idle"], rows)
    if report.startup_s is not None:
        yield indented(
            f"Outside the loop: start-up {duration(report.startup_s)}, shutdown {duration(report.shutdown_s)}"
        )


def _steps(report: Report) -> Iterator[RenderableType]:
    yield from heading("Steps")
    yield indented(
        f"{report.train_steps:,} training, {report.eval_steps:,} evaluation; "
        f"{counted(report.updates, 'optimizer update')}; {counted(report.pulls, 'batch', 'batches')} pulled"
    )
    spreads = {"step": report.step_ms, "lost in a step": report.wait_ms}
    rows = [(name, *_spread_cells(spread)) for name, spread in spreads.items() if spread]
    if rows:
        yield table(["", "mean", "p50", "p90", "p95", "p99", "max"], rows)
    if report.probed_steps:
        yield indented(f"Left out of these times: {counted(report.probed_steps, 'probed step')}")


def _spread_cells(spread: Spread) -> list[str]:
    return [milliseconds(value) for value in vars(spread).values()]


def _hottest_lines(report: Report) -> Iterator[RenderableType]:
    if (lost := report.lost) is None:
        return
    rows = [
        (
            category if number == 0 else "",
            *map(duration, (hot.lost_s, hot.on_cpu_s, hot.blocked_s)),
            line_text(hot.where),
        )
        for category, lines in sorted(report.lines.items(), key=lambda item: -lost[item[0]])
        if lost[category] >= SMALLEST_SHARE_WITH_LINES * report.loop_s
        for number, hot in enumerate(lines[:LINES_SHOWN])
    ]
    if rows:
        yield from heading("Hottest lines")
        yield table(["bucket", "lost", "on CPU", "blocked", "line"], rows, left=(0, 4))


def _host(host: HostUse) -> Iterator[RenderableType]:
    if host.machine_cores is None:
        return
    yield from heading(f"Host {host.host}")
    quota = (
        f"; quota {figure(host.quota_cores)} cores, throttled {duration(host.throttled_s)}" if host.quota_cores else ""
    )
    yield indented(
        f"CPU: {host.allowed_cores} of {host.machine_cores} cores allowed, {figure(host.busy_cores)} busy, "
        f"{figure(host.job_cores)} by this job{quota}"
    )
    yield indented(f"Least free: memory {size(host.memory_free_bytes)}, /dev/shm {size(host.shm_free_bytes)}")
    yield indented(
        f"Reads: disk {_per_second(host.disk_read_bytes_per_s)}, network {_per_second(host.network_read_bytes_per_s)}"
    )


def _per_second(nbytes: float | None) -> str:
    return UNKNOWN if nbytes is None else f"{size(nbytes)}/s"
