"""The tables behind the verdict."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.loader_summary import Boundary, LoaderSummary
from unstall.analysis.machine import HostUse
from unstall.analysis.statistics import Spread
from unstall.diagnosis.report import Report
from unstall.render.console import indented, plain, table
from unstall.render.lines import code_of, place_of
from unstall.wording import UNKNOWN, counted, duration, figure, percent, size

EPOCHS_SHOWN = 10
WORKERS_SHOWN = 16
PROCESSES_SHOWN = 8
LINES_SHOWN = 3
SMALLEST_SHARE_WITH_LINES = 0.01


def details(report: Report) -> Iterator[RenderableType]:
    yield from _ledger(report)
    yield from _steps(report)
    yield from _hottest_lines(report)
    for loader in report.loaders:
        yield from _loader(loader, show_rank=report.ranks > 1)
    for host in report.hosts:
        yield from _host(host)
    if report.processes:
        rows = [
            (f"{use.role} {use.pid}", figure(use.cpu_cores), size(use.memory_bytes), _per_second(use.read_bytes_per_s))
            for use in report.processes[:PROCESSES_SHOWN]
        ]
        yield table(["process", "cores", "private memory", "reads"], rows)


def _heading(text: str) -> Iterator[RenderableType]:
    yield ""
    yield plain(text, "bold")


def _ledger(report: Report) -> Iterator[RenderableType]:
    yield from _heading(f"Ledger ({report.device})")
    rows = [
        (name, duration(seconds), percent(seconds / report.loop_s), duration(report.lost[name]))
        for name, seconds in report.ledger.items()
        if seconds > 0
    ]
    rows.append(("loop", duration(report.loop_s), "100%", duration(report.waiting_share * report.loop_s)))
    yield table(["bucket", "host time", "share", "device idle"], rows)
    if report.startup_s is not None:
        yield indented(
            f"Outside the loop: start-up {duration(report.startup_s)}, shutdown {duration(report.shutdown_s)}"
        )


def _steps(report: Report) -> Iterator[RenderableType]:
    yield from _heading("Steps")
    yield indented(
        f"{report.train_steps:,} training, {report.eval_steps:,} evaluation; "
        f"{counted(report.updates, 'optimizer update')}; {counted(report.pulls, 'batch', 'batches')} pulled"
    )
    spreads = {"step": report.step_ms, "lost in a step": report.wait_ms}
    rows = [(name, *_spread_cells(spread)) for name, spread in spreads.items() if spread]
    yield table(["", "mean", "p50", "p90", "p95", "p99", "max"], rows)


def _spread_cells(spread: Spread) -> list[str]:
    return [_ms(value) for value in vars(spread).values()]


def _hottest_lines(report: Report) -> Iterator[RenderableType]:
    rows = [
        (
            bucket if number == 0 else "",
            *map(duration, (hot.lost_s, hot.on_cpu_s, hot.blocked_s)),
            f"{place_of(hot.where)}  {code_of(hot.where)}",
        )
        for bucket, lines in sorted(report.lines.items(), key=lambda item: -report.lost[item[0]])
        if report.lost[bucket] >= SMALLEST_SHARE_WITH_LINES * report.loop_s
        for number, hot in enumerate(lines[:LINES_SHOWN])
    ]
    if rows:
        yield from _heading("Hottest lines")
        yield table(["bucket", "lost", "on CPU", "blocked", "line"], rows, left=(0, 4))


def _loader(loader: LoaderSummary, show_rank: bool) -> Iterator[RenderableType]:
    title = f"Loader {loader.name}" + (f", rank {loader.rank}" if show_rank else "")
    yield from _heading(title + (f" ({place_of(loader.created_at)})" if loader.created_at else ""))
    yield indented(", ".join(f"{name}={value}" for name, value in loader.settings.items() if value is not None))
    pulled = counted(loader.batches, "batch", "batches")
    if loader.is_inner:
        yield indented(f"{pulled}, pulled by another loader or thread")
    else:
        parts = sorted(loader.lost_to.items(), key=lambda part: -part[1])
        named = [f"{name.replace('_', ' ')} {duration(lost)}" for name, lost in parts if lost > 0.02 * loader.lost_s]
        yield indented(f"{pulled}; {duration(loader.lost_s)} lost" + (f": {', '.join(named)}" if named else ""))
    yield from _batch(loader)
    if loader.workers:
        rows = [
            (
                str(each.index),
                f"{each.batches:,}",
                *map(duration, (each.on_cpu_s, each.blocked_s, each.waiting_for_core_s)),
            )
            for each in loader.workers[:WORKERS_SHOWN]
        ]
        yield table(["worker", "batches", "on CPU", "blocked", "waiting for a core"], rows)
    yield _epochs(loader)


def _batch(loader: LoaderSummary) -> Iterator[RenderableType]:
    batch = loader.batch
    if batch.fetch_ms is None:
        return
    yield indented(
        f"A batch: {figure(batch.samples)} samples, {counted(batch.tensors or 0, 'tensor')}, {size(batch.bytes)}; "
        f"sampler {_ms(batch.sampler_ms)}, fetch {_ms(batch.fetch_ms)} (collate {_ms(batch.collate_ms)})"
        + (f", send {_ms(batch.send_ms)}, receive {_ms(batch.receive_ms)}" if loader.workers else "")
    )
    yield indented(
        f"In a fetch: on CPU {_ms(batch.on_cpu_ms)}, blocked {_ms(batch.blocked_ms)}, "
        f"waiting for a core {_ms(batch.waiting_for_core_ms)}"
    )
    if loader.slowest_samples:
        samples = (
            _ms(each.ms) + ("" if each.index is None else f" (index {each.index})")
            for each in loader.slowest_samples[:3]
        )
        yield indented(f"Slowest samples: {', '.join(samples)}")


def _epochs(loader: LoaderSummary) -> RenderableType:
    def cells(boundary: Boundary) -> list[str]:
        return [duration(seconds) for seconds in vars(boundary).values()]

    rows = [
        (str(each.number), f"{each.batches:,}", duration(each.duration_s), duration(each.lost_s), *cells(each.boundary))
        for each in loader.epochs[:EPOCHS_SHOWN]
    ]
    if loader.epoch_count > EPOCHS_SHOWN:
        rows.append((f"mean of {loader.epoch_count:,}", "", "", "", *cells(loader.mean_boundary)))
    boundary = ["iter()", "worker ready", "first batch", "refill", "tail", "teardown"]
    return table(["epoch", "batches", "time", "lost", *boundary], rows)


def _host(host: HostUse) -> Iterator[RenderableType]:
    if host.machine_cores is None:
        return
    yield from _heading(f"Host {host.host}")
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


def _ms(milliseconds: float | None) -> str:
    return duration(None if milliseconds is None else milliseconds / 1000)


def _per_second(nbytes: float | None) -> str:
    return UNKNOWN if nbytes is None else f"{size(nbytes)}/s"
