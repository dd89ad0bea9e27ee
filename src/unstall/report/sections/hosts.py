"""Ranks, hosts and processes, and what the recording took from them."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.host.overhead import OwnCost
from unstall.analysis.host.usage import HostUse
from unstall.analysis.ranks.summary import RankDifference
from unstall.report import cells
from unstall.report.document import Cell, Paragraph, Row, Section, Table
from unstall.results.report import Report
from unstall.wording import UNKNOWN, duration, figure, ranks_named, size

RANKS_SHOWN = 16
PROCESSES_SHOWN = 8


def rank_section(report: Report) -> Section:
    shown = sorted(report.by_rank, key=lambda each: -(each.last_share or 0))[:RANKS_SHOWN]
    rows: list[Row] = [
        (
            *(str(each.rank), each.host, cells.amount(each.steps)),
            *map(cells.duration, (each.busy_s, each.own_lost_s, each.peers_s)),
            cells.percent(each.last_share),
        )
        for each in sorted(shown, key=lambda each: each.rank)
    ]
    headers = ["rank", "host", "steps", "computing", "own waits", "collective wait", "last to arrive"]
    title = "Ranks" + (f" (the {RANKS_SHOWN} that are most often last)" if report.ranks > RANKS_SHOWN else "")
    return Section(title, [Table(headers, rows), *map(_difference, report.rank_differences)])


def _difference(difference: RankDifference) -> Paragraph:
    values = "; ".join(
        f"{value} on {ranks_named(ranks)}" for value, ranks in list(difference.ranks.items())[:RANKS_SHOWN]
    )
    return Paragraph(f"{difference.name} is {values}", label="Differs")


def host_sections(report: Report) -> Iterator[Section]:
    yield from (_host(host) for host in report.hosts if host.machine_cores is not None)
    rows = [
        (
            f"{use.role} {use.pid}",
            cells.figure(use.cpu_cores),
            cells.size(use.memory_bytes),
            _rate(use.read_bytes_per_s),
        )
        for use in report.processes[:PROCESSES_SHOWN]
    ]
    if rows:
        yield Section(
            "Processes", [Table(["process", "cores", "private memory", "reads (files, pipes, imports)"], rows)]
        )
    if not report.is_traced:
        yield Section("What recording cost", [_own_cost(report.own_cost)])


def _host(host: HostUse) -> Section:
    quota = (
        f"; quota {figure(host.quota_cores)} cores, throttled {duration(host.throttled_s)}" if host.quota_cores else ""
    )
    lines = [
        f"CPU: {host.allowed_cores} of {host.machine_cores} cores allowed, {figure(host.busy_cores)} busy, "
        f"{figure(host.job_cores)} by this job{quota}",
        f"Least free: memory {size(host.memory_free_bytes)}, /dev/shm {size(host.shm_free_bytes)}",
        f"Reads: disk {_rate(host.disk_read_bytes_per_s)}, network {_rate(host.network_read_bytes_per_s)}",
    ]
    return Section(f"Host {host.host}", [Paragraph(line) for line in lines])


def _rate(nbytes: float | None) -> Cell:
    return Cell(UNKNOWN if nbytes is None else f"{size(nbytes)}/s", nbytes)


def _own_cost(cost: OwnCost) -> Paragraph:
    hooks = UNKNOWN
    if cost.step_us is not None and cost.loop_share is not None:
        hooks = f"{duration(cost.step_us / 1e6)} a step, {cost.loop_share:.1%} of the loop"
    cores = UNKNOWN if cost.background_cores is None else f"{cost.background_cores:.1%} of a core"
    return Paragraph(f"On the training thread: {hooks}; in the background: {cores}; on disk: {size(cost.disk_bytes)}")
