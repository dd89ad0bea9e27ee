"""CPU, memory, GPU and disk over time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.devices.gpus import own_gpu
from unstall.analysis.host.series import Series, levels, process_memory, rates
from unstall.analysis.job import Job
from unstall.analysis.loop.slices import extremes_in_slices
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.clock import JobClock
from unstall.report.charts.figures import DASHES, Spec, TimeAxis, figure_of, numbers
from unstall.report.document import Chart, ChartGroup
from unstall.wording import counted

SLICES = 300
_BYTES = {"tickformat": "~s", "hoverformat": ".3~s", "ticksuffix": "B"}


@dataclass(frozen=True)
class _Panel:
    title: str
    series: dict[str, Series]
    yaxis: Spec


def resources(job: Job, clock: JobClock) -> ChartGroup:
    rank = max(job.detailed, key=lambda each: each.own_lost_s)
    panels = (*_of_the_device(rank), *_of_the_host(rank))
    charts = [chart for panel in panels if (chart := _chart(panel, rank, clock))]
    whose = f"The host of rank {rank.number}, which lost the most by itself," if len(job.ranks) > 1 else "The host"
    return ChartGroup(
        "machine", "Machine", f"{whose} during the loop. CPU, GPU and reads include other programs'.", charts
    )


def _of_the_device(rank: Rank) -> Iterator[_Panel]:
    allocator = rank.timeline.memory
    allocator = allocator[allocator.reserved >= 0]
    memory = {
        "in use": levels(allocator.time, allocator.in_use),
        "reserved": levels(allocator.time, allocator.reserved),
    }
    if (gpu := own_gpu(rank)) and (monitor := rank.monitor):
        rows = monitor.gpu_readings[monitor.gpu_readings.gpu == gpu.id]
        memory["whole GPU"] = levels(rows.time, rows.memory)
        busy = {"any kernel running": levels(rows.time, rows.utilization)}
        yield _Panel(f"GPU: {gpu.model}", busy, {"range": [0, 105], "ticksuffix": "%"})
    yield _Panel("Device memory", memory, _BYTES)


def _of_the_host(rank: Rank) -> Iterator[_Panel]:
    if monitor := rank.monitor:
        host, machine = monitor.host, monitor.machine
        cores = len(machine.affinity) if machine.affinity else machine.cores
        busy = {"cores busy": rates(host.time, host.busy)}
        yield _Panel(f"CPU: {counted(cores, 'core')}", busy, {"range": [0, cores * 1.05]})
        shared = levels(host.time, host.shm_free)
        in_shm = {"/dev/shm": shared.replace(value=machine.shm_size - shared.value)} if machine.shm_size else {}
        yield _Panel("Host memory", {**process_memory(monitor, rank), **in_shm}, _BYTES)
        reads = {"disk": rates(host.time, host.disk_read), "network": rates(host.time, host.network_read)}
        yield _Panel("Reads", reads, {**_BYTES, "ticksuffix": "B/s"})


def _chart(panel: _Panel, rank: Rank, clock: JobClock) -> Chart | None:
    axis, traces = TimeAxis.spanning(clock.length), []
    for number, (name, series) in enumerate(panel.series.items()):
        rows = series[(series.time >= rank.start) & (series.time <= rank.end)]
        if len(rows) > 1 and rows.value.any():
            times = rows.time - clock.zero(rank)
            kept = extremes_in_slices(times, rows.value.astype(float), clock.length, SLICES)
            points = {"x": axis.values(times[kept]), "y": numbers(rows.value[kept], 3)}
            line = {"color": f"--series-{number + 1}", "width": 1.75, "dash": DASHES[number % len(DASHES)]}
            traces.append({"name": name, "mode": "lines", "line": line, **points})
    layout = {"xaxis": axis.spec(0, clock.length), "yaxis": {"rangemode": "tozero", "fixedrange": True, **panel.yaxis}}
    figure = figure_of(traces, 200, hovermode="x unified", showlegend=True, **layout)
    return Chart(panel.title, figure) if traces else None
