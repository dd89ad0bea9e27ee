"""CPU, memory, GPU and disk over time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from unstall.analysis.devices import own_gpu
from unstall.analysis.job import Job
from unstall.analysis.job_clock import JobClock
from unstall.analysis.resources import levels, process_memory, rates
from unstall.analysis.slices import extremes_in_slices
from unstall.analysis.trainer import Trainer
from unstall.report.html.figures import DASHES, Chart, Section, Spec, TimeAxis, figure_of, numbers
from unstall.store.columns import Columns
from unstall.store.tables import GPUS, HOST, MEMORY
from unstall.timeline import facts
from unstall.wording import counted

SLICES = 300
_BYTES = {"tickformat": "~s", "hoverformat": ".3~s", "ticksuffix": "B"}


@dataclass(frozen=True)
class _Panel:
    title: str
    series: dict[str, Columns]
    yaxis: Spec


def resources(job: Job, clock: JobClock) -> Section:
    trainer = max(job.ranks_in_detail, key=lambda each: each.own_lost_s)
    panels = (*_of_the_device(job, trainer), *_of_the_host(job, trainer))
    charts = [chart for panel in panels if (chart := _chart(panel, trainer, clock))]
    whose = f"The host of rank {trainer.rank}, which lost the most by itself," if len(job.trainers) > 1 else "The host"
    return Section(
        "machine", "Machine", f"{whose} during the loop. CPU, GPU and reads include other programs'.", charts
    )


def _of_the_device(job: Job, trainer: Trainer) -> Iterator[_Panel]:
    allocator = trainer.log.rows(MEMORY, trainer.thread)
    allocator = allocator[allocator.reserved >= 0]
    memory = {
        "in use": levels(allocator.time, allocator.in_use),
        "reserved": levels(allocator.time, allocator.reserved),
    }
    if (gpu := own_gpu(job, trainer)) and (monitor := job.monitor_of(trainer)):
        rows = monitor.rows(GPUS)
        rows = rows[rows.gpu == next(note.id for note in monitor.notes(facts.Gpu) if note.uuid == gpu.uuid)]
        memory["whole GPU"] = levels(rows.time, rows.memory)
        busy = {"any kernel running": levels(rows.time, rows.utilization)}
        yield _Panel(f"GPU: {gpu.model}", busy, {"range": [0, 105], "ticksuffix": "%"})
    yield _Panel("Device memory", memory, _BYTES)


def _of_the_host(job: Job, trainer: Trainer) -> Iterator[_Panel]:
    if monitor := job.monitor_of(trainer):
        host, machine = monitor.rows(HOST), monitor.notes(facts.Machine)[0]
        cores = len(machine.affinity) if machine.affinity else machine.cores
        busy = {"cores busy": rates(host.time, host.busy)}
        yield _Panel(f"CPU: {counted(cores, 'core')}", busy, {"range": [0, cores * 1.05]})
        shared = levels(host.time, host.shm_free)
        in_shm = {"/dev/shm": shared.replace(value=machine.shm_size - shared.value)} if machine.shm_size else {}
        yield _Panel("Host memory", {**process_memory(monitor, trainer), **in_shm}, _BYTES)
        reads = {"disk": rates(host.time, host.disk_read), "network": rates(host.time, host.network_read)}
        yield _Panel("Reads", reads, {**_BYTES, "ticksuffix": "B/s"})


def _chart(panel: _Panel, trainer: Trainer, clock: JobClock) -> Chart | None:
    axis, traces = TimeAxis.spanning(clock.length), []
    for number, (name, series) in enumerate(panel.series.items()):
        rows = series[(series.time >= trainer.start) & (series.time <= trainer.end)]
        if len(rows) > 1 and rows.value.any():
            times = rows.time - clock.zero(trainer.log)
            kept = extremes_in_slices(times, rows.value.astype(float), clock.length, SLICES)
            points = {"x": axis.values(times[kept]), "y": numbers(rows.value[kept], 3)}
            line = {"color": f"--series-{number + 1}", "width": 1.75, "dash": DASHES[number % len(DASHES)]}
            traces.append({"name": name, "mode": "lines", "line": line, **points})
    layout = {"xaxis": axis.spec(0, clock.length), "yaxis": {"rangemode": "tozero", "fixedrange": True, **panel.yaxis}}
    figure = figure_of(traces, 200, hovermode="x unified", showlegend=True, **layout)
    return Chart(panel.title, figure) if traces else None
