"""What the machine offered a trainer during its loop, and who else was using it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import max_by
from unstall.analysis.growth import growth, growth_by
from unstall.analysis.job import Job
from unstall.analysis.trainer import Trainer
from unstall.store import notes
from unstall.store.columns import Array
from unstall.store.reader import ProcessLog, rows_of
from unstall.store.tables import HOST, PROCESSES, STOLEN, USAGE
from unstall.timeline import facts

NOTICEABLE_STEAL = 0.05
_LONGEST_EXIT_S = 0.05


@dataclass(frozen=True)
class ProcessUse:
    pid: int
    role: str  # "trainer", "worker", or the program's name
    cpu_cores: float | None
    memory_bytes: int | None  # the most that was private to it
    read_bytes_per_s: float | None


@dataclass(frozen=True)
class HostUse:
    """Rates are means over the loop. None is unknown."""

    host: str
    machine_cores: int | None = None
    allowed_cores: int | None = None
    quota_cores: float | None = None
    throttled_s: float | None = None
    busy_cores: float | None = None
    stolen_cores: float | None = None  # by a virtual machine's host
    job_cores: float | None = None  # all recorded trainers and workers
    memory_free_bytes: int | None = None  # the least seen
    shm_size_bytes: int | None = None
    shm_free_bytes: int | None = None  # the least seen
    disk_read_bytes_per_s: float | None = None
    network_read_bytes_per_s: float | None = None

    @property
    def foreign_cores(self) -> float:
        return max(0.0, (self.busy_cores or 0) - (self.job_cores or 0))

    @property
    def stolen_share(self) -> float:
        """How much later one thread gets done. A thread that mostly sleeps is robbed each time it wakes."""
        stolen = self.stolen_cores or 0.0
        return stolen / max(1.0, stolen + (self.busy_cores or 0))


def host_use(job: Job, trainer: Trainer) -> HostUse:
    host, monitor = trainer.log.process.host, job.monitor_of(trainer)
    if monitor is None:
        return HostUse(host)
    machine, rows = monitor.notes(facts.Machine)[0], monitor.rows(HOST)
    stolen = monitor.rows(STOLEN)
    during = rows[_around(rows.time, trainer)]

    def rate(totals: Array) -> float | None:
        return _rate(rows.time, totals, trainer)

    return HostUse(
        host,
        machine_cores=machine.cores,
        allowed_cores=len(machine.affinity) if machine.affinity else machine.cores,
        quota_cores=machine.quota,
        throttled_s=growth(rows.time, rows.throttled, trainer.start, trainer.end),
        busy_cores=_busy_cores(monitor, trainer),
        stolen_cores=_rate(stolen.time, stolen.stolen, trainer),
        job_cores=cores_used([log for log in job.recording.logs if log.process.host == host], trainer),
        memory_free_bytes=_least(during.memory_free),
        shm_size_bytes=machine.shm_size,
        shm_free_bytes=_least(during.shm_free),
        disk_read_bytes_per_s=rate(rows.disk_read),
        network_read_bytes_per_s=rate(rows.network_read),
    )


def cores_used(logs: list[ProcessLog], trainer: Trainer) -> float:
    """By these processes' own account, which misses none that was short-lived."""
    usage = rows_of(logs, USAGE)
    seconds = np.nansum(growth_by(usage.process, usage.time, usage.cpu, len(logs), trainer.start, trainer.end))
    is_new = np.array([log.is_worker and trainer.start < log.origin < trainer.end for log in logs])
    before_first_record = -max_by(usage.process, -usage.cpu, len(logs))
    seconds += np.nansum(before_first_record[is_new])
    # No record can cover a worker's last moments, in which the system frees its memory.
    for loader in trainer.loaders:
        lasted = (loader.teardowns.end - loader.teardowns.start).clip(max=_LONGEST_EXIT_S)
        seconds += float((lasted * loader.epochs.workers[loader.teardowns.epoch]).sum()) / 2
    return float(seconds) / trainer.loop_s


def _busy_cores(monitor: ProcessLog, trainer: Trainer) -> float | None:
    """From samples inside the loop only: start-up and shutdown are busy in their own way."""
    rows = monitor.rows(HOST)
    rows = rows[(rows.time >= trainer.start) & (rows.time <= trainer.end)]
    return float((rows.busy[-1] - rows.busy[0]) / (rows.time[-1] - rows.time[0])) if len(rows) > 1 else None


def process_use(job: Job, trainer: Trainer) -> list[ProcessUse]:
    """The job's processes on the trainer's host that the monitor saw during the loop, the busiest first."""
    monitor = job.monitor_of(trainer)
    if monitor is None:
        return []
    roles = process_roles(job, monitor)
    rows = monitor.rows(PROCESSES)
    rows = rows[(rows.time >= trainer.start) & (rows.time <= trainer.end)]
    pids, process = np.unique(rows.pid, return_inverse=True)
    private, anonymous = (max_by(process, nbytes, len(pids)).tolist() for nbytes in (rows.private, rows.anonymous))
    cpu, read = (
        [
            None if math.isnan(rise) else max(0.0, rise) / trainer.loop_s
            for rise in growth_by(process, rows.time, totals, len(pids), trainer.start, trainer.end).tolist()
        ]
        for totals in (rows.cpu, rows.read)
    )
    uses = []
    for number, pid in enumerate(pids.tolist()):
        role = roles.get(pid, "")
        # A forked worker's anonymous memory is mostly its parent's.
        memory = private[number] if role == "worker" else max(private[number], anonymous[number])
        uses.append(ProcessUse(pid, role, cpu[number], int(memory) if memory >= 0 else None, read[number]))
    return sorted(uses, key=lambda use: -(use.cpu_cores or 0))


def process_roles(job: Job, monitor: ProcessLog) -> dict[int, str]:
    roles = {note.pid: note.name for note in monitor.notes(notes.Command)}
    for log in job.recording.logs:
        if log is not monitor and log.process.host == monitor.process.host:
            roles[log.process.pid] = "worker" if log.is_worker else "trainer"
    return roles


def _rate(times: Array, totals: Array, trainer: Trainer) -> float | None:
    rise = growth(times, totals, trainer.start, trainer.end)
    return None if rise is None else max(0.0, rise) / trainer.loop_s


def _around(times: Array, trainer: Trainer) -> slice:
    first, last = np.searchsorted(times, [trainer.start, trainer.end])
    return slice(max(0, first - 1), last + 1)


def _least(values: Array) -> int | None:
    return int(values[values >= 0].min()) if np.any(values >= 0) else None
