"""The device's phases, syncs, copies and memory, and the operators of a trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from rich.console import RenderableType

from unstall.analysis.devices.gpus import GpuUse, Readings
from unstall.analysis.devices.memory import MemoryUse
from unstall.analysis.devices.operators import TraceSummary
from unstall.analysis.devices.summary import DeviceSummary, SyncSummary
from unstall.report.console import heading, indented, table
from unstall.report.lines import line_text
from unstall.results.report import Report
from unstall.wording import UNKNOWN, counted, duration, figure, milliseconds, percent, size

SITES_SHOWN = 5
OPERATORS_SHOWN = 10
NAME_WIDTH = 70
SMALLEST_WAIT_SHARE = 0.005


def device_details(report: Report) -> Iterator[RenderableType]:
    first = report.devices[0]
    rank = f", rank {first.rank}" if report.ranks > 1 else ""
    if first.phases is not None:
        name = first.name if first.index is None else f"{first.name}:{first.index}, {first.model}"
        yield from heading(f"Device ({name}{rank})")
        yield from _device(first, report)
    if first.memory is not None:
        yield from heading(
            f"Memory of the {first.memory.of} ({counted(first.memory.steps_measured, 'step')} read{rank})"
        )
        yield from _memory(first.memory)
    if report.ranks > 1 and first.phases is not None:
        yield from heading("Devices by rank")
        yield table(["rank", "model's time", "utilisation", "peak memory", "uuid"], map(_rank, report.devices), (0, 4))
    if report.trace is not None:
        yield from trace_details(report.trace, report.run)


def _device(device: DeviceSummary, report: Report) -> Iterator[RenderableType]:
    steps = max(1, report.steps)
    phases = [f"{name} {duration(seconds / steps)}" for name, seconds in (device.phases or {}).items() if seconds]
    yield indented(f"A step on the device: {', '.join(phases) or UNKNOWN}")
    hidden = [
        f"{name.replace('_', ' ')} {duration(seconds)}"
        for name, seconds in (device.hidden or {}).items()
        if seconds > SMALLEST_WAIT_SHARE * report.loop_s
    ]
    yield indented(f"Host waits hidden behind queued work: {', '.join(hidden) or 'none'}")
    if copies := device.transfers:
        line = f"Copies to the device: {copies.count:,}"
        if copies.count:
            line += f", {size(copies.bytes)} in all; {copies.pinned:,} pinned, {copies.non_blocking:,} non-blocking"
        yield indented(line)
        yield from _sites(copies, "copies")
    if device.syncs:
        yield indented(f"Host syncs seen: {device.syncs.count:,}")
        yield from _sites(device.syncs, "syncs")
    if device.gpu:
        yield from gpu_details(device.gpu)


def _sites(calls: SyncSummary, noun: str) -> Iterator[RenderableType]:
    rows = [
        (
            f"{site.count:,}",
            *map(duration, (site.host_s, site.idle_s)),
            line_text(site.where) if site.where else UNKNOWN,
        )
        for site in calls.sites[:SITES_SHOWN]
    ]
    if rows:
        yield table([noun, "host time", "device idle", "line"], rows, left=(3,))


def gpu_details(gpu: GpuUse) -> Iterator[RenderableType]:
    def row(name: str, readings: Readings | None, word: Callable[[float], str]) -> list[str]:
        return [name, *(map(word, vars(readings).values()) if readings else [UNKNOWN])]

    rows = [row("utilisation", gpu.utilization, percent), row("memory", gpu.memory_bytes, size)]
    yield table([f"NVML, {counted(gpu.samples, 'sample')}", "mean", "median", "min", "max", "p95", "p99"], rows)


def _memory(memory: MemoryUse) -> Iterator[RenderableType]:
    kinds = (
        {"in use": memory.in_use, "reserved": memory.reserved} if memory.of == "device" else {"resident": memory.in_use}
    )
    rows = [
        [moment.replace("_", " "), *(size(each) for levels in kinds.values() for each in vars(levels[moment]).values())]
        for moment in memory.in_use
        if all(levels[moment] for levels in kinds.values())
    ]
    yield table(["", *(header for kind in kinds for header in (kind, "at most"))], rows)
    if memory.peak_bytes is not None:
        yield indented(f"Peak in use: {size(memory.peak_bytes)} of {size(memory.capacity_bytes)}")


def _rank(device: DeviceSummary) -> list[str]:
    utilization = device.gpu.utilization if device.gpu else None
    return [
        str(device.rank),
        duration(sum(time for name, time in device.phases.items() if name != "transfer") if device.phases else None),
        percent(utilization.mean if utilization else None),
        size(device.memory.peak_bytes if device.memory else None),
        device.uuid or UNKNOWN,
    ]


def trace_details(trace: TraceSummary, run: str) -> Iterator[RenderableType]:
    yield from heading(f"Top operators (own time in a step, from {counted(trace.steps, 'traced step')})")
    for kind, operators in (("operator", trace.operators), ("kernel", trace.kernels)):
        if not operators:
            continue
        columns = 3 if operators[0].device_ms is None else 4
        rows = [
            [each.name[:NAME_WIDTH], figure(each.calls), *map(milliseconds, (each.host_ms, each.device_ms))][:columns]
            for each in operators[:OPERATORS_SHOWN]
        ]
        yield table([kind, "calls", "host", "device"][:columns], rows)
    more = f" and {len(trace.files) - 1} more" if len(trace.files) > 1 else ""
    yield indented(f"Open in Perfetto: {os.path.join(run, trace.files[0])}{more}")
