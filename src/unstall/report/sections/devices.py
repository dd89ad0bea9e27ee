"""The device's phases, syncs, copies and memory, and the operators of a trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from unstall.analysis.devices.gpus import GpuUse, Readings
from unstall.analysis.devices.memory import MemoryUse
from unstall.analysis.devices.operators import TraceSummary
from unstall.analysis.devices.summary import DeviceSummary, SyncSummary
from unstall.report import cells
from unstall.report.document import Cell, Paragraph, Part, Row, Section, Table
from unstall.report.labels import source_line
from unstall.results.report import Report
from unstall.wording import UNKNOWN, counted, duration, size

SITES_SHOWN = 5
OPERATORS_SHOWN = 10
NAME_WIDTH = 70
SMALLEST_WAIT_SHARE = 0.005


def device_sections(report: Report) -> Iterator[Section]:
    first = report.devices[0]
    rank = f", rank {first.rank}" if report.ranks > 1 else ""
    if first.phases is not None:
        name = first.name if first.index is None else f"{first.name}:{first.index}"
        name += f", {first.model}" if first.model else ""
        yield Section(f"Device ({name}{rank})", list(_device(first, report)))
    if (memory := first.memory) is not None:
        title = f"Memory of the {memory.of} ({counted(memory.steps_measured, 'step')} read{rank})"
        yield Section(title, list(_memory(memory)))
    if len(report.devices) > 1 and first.phases is not None and not report.is_traced:
        headers = ["rank", "device", "idle", "model's time", "utilisation", "peak memory", "uuid"]
        yield Section("Devices by rank", [Table(headers, [_rank(device) for device in report.devices])])


def _device(device: DeviceSummary, report: Report) -> Iterator[Part]:
    steps = max(1, report.steps)
    phases = [f"{name} {duration(seconds / steps)}" for name, seconds in (device.phases or {}).items() if seconds]
    yield Paragraph(f"A step on the device: {', '.join(phases) or UNKNOWN}")
    hidden = [
        f"{name.replace('_', ' ')} {duration(seconds)}"
        for name, seconds in (device.hidden or {}).items()
        if seconds > SMALLEST_WAIT_SHARE * report.loop_s
    ]
    yield Paragraph(f"Host waits hidden behind queued work: {', '.join(hidden) or 'none'}")
    if copies := device.transfers:
        line = f"Copies to the device: {copies.count:,}"
        if copies.count:
            line += f", {size(copies.bytes)} in all; {copies.pinned:,} pinned, {copies.non_blocking:,} non-blocking"
        yield _sites(copies, "copies", line)
    if device.syncs:
        yield _sites(device.syncs, "syncs", f"Host syncs seen: {device.syncs.count:,}")
    if device.gpu:
        yield gpu_table(device.gpu)


def _sites(calls: SyncSummary, noun: str, caption: str) -> Table:
    rows: list[Row] = [
        (
            cells.amount(site.count) if site.count else "sampled",
            *map(cells.duration, (site.host_s, site.idle_s)),
            str(source_line(site.where)) if site.where else UNKNOWN,
        )
        for site in calls.sites[:SITES_SHOWN]
    ]
    return Table([noun, "host time", "device idle", "line"], rows, caption)


def gpu_table(gpu: GpuUse) -> Table:
    figures = ["mean", "median", "min", "max", "p95", "p99"]

    def row(name: str, readings: Readings | None, cell: Callable[[float | None], Cell]) -> Row:
        return [name, *map(cell, vars(readings).values() if readings else [None] * len(figures))]

    rows = [row("utilisation", gpu.utilization, cells.percent), row("memory", gpu.memory_bytes, cells.size)]
    return Table([f"NVML, {counted(gpu.samples, 'sample')}", *figures], rows)


def _memory(memory: MemoryUse) -> Iterator[Part]:
    kinds = (
        {"in use": memory.in_use, "reserved": memory.reserved} if memory.of == "device" else {"resident": memory.in_use}
    )
    rows: list[Row] = [
        (
            moment.replace("_", " "),
            *(cells.size(each) for levels in kinds.values() for each in vars(levels[moment]).values()),
        )
        for moment in memory.in_use
        if all(levels[moment] for levels in kinds.values())
    ]
    yield Table(["", *(header for kind in kinds for header in (kind, "at most"))], rows)
    if memory.peak_bytes is not None:
        yield Paragraph(f"Peak in use: {size(memory.peak_bytes)} of {size(memory.capacity_bytes)}")


def _rank(device: DeviceSummary) -> Row:
    utilization = device.gpu.utilization if device.gpu else None
    working = sum(time for name, time in device.phases.items() if name != "transfer") if device.phases else None
    return [
        str(device.rank),
        device.name if device.index is None else f"{device.name}:{device.index}",
        cells.percent(device.idle_share),
        cells.duration(working),
        cells.percent(utilization.mean if utilization else None),
        cells.size(device.memory.peak_bytes if device.memory else None),
        device.uuid or UNKNOWN,
    ]


def operator_section(trace: TraceSummary, run: str) -> Section:
    parts: list[Part] = []
    for kind, operators in (("operator", trace.operators), ("kernel", trace.kernels)):
        columns = 3 if operators and operators[0].device_ms is None else 4
        rows: list[Row] = [
            (each.name[:NAME_WIDTH], cells.figure(each.calls), *map(cells.milliseconds, (each.host_ms, each.device_ms)))
            for each in operators[:OPERATORS_SHOWN]
        ]
        parts.append(Table([kind, "calls", "host", "device"][:columns], [row[:columns] for row in rows]))
    more = f" and {len(trace.files) - 1} more" if len(trace.files) > 1 else ""
    parts.append(Paragraph(f"Open in Perfetto: {os.path.join(run, trace.files[0])}{more}"))
    return Section(f"Top operators (own time in a step, from {counted(trace.steps, 'traced step')})", parts)
