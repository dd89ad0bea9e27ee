"""What the machine offered a rank during its loop, and who else was using it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.host.growth import growth, growth_by
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import max_by
from unstall.timeline.host import CpuTotals, Monitor
from unstall.timeline.process import Process
from unstall.timeline.table import Array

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
    job_cores: float | None = None  # all recorded ranks and workers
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


def host_use(rank: Rank) -> HostUse:
    host, monitor = rank.process.host, rank.monitor
    if monitor is None:
        return HostUse(host)
    machine, rows, stolen = monitor.machine, monitor.host, monitor.stolen
    during = rows[_around(rows.time, rank)]
    programs = _program_cores(rank) * training_processes(rank)  # the host's other ranks are taken to be alike

    def rate(totals: Array) -> float | None:
        return _rate(rows.time, totals, rank)

    return HostUse(
        host,
        machine_cores=machine.cores,
        allowed_cores=len(machine.affinity) if machine.affinity else machine.cores,
        quota_cores=machine.quota,
        throttled_s=growth(rows.time, rows.throttled, rank.start, rank.end),
        busy_cores=_busy_cores(monitor, rank),
        stolen_cores=_rate(stolen.time, stolen.stolen, rank),
        job_cores=_cores_used(rank.timeline.host.processes, rank.timeline.host.cpu, rank) + programs,
        memory_free_bytes=_least(during.memory_free),
        shm_size_bytes=machine.shm_size,
        shm_free_bytes=_least(during.shm_free),
        disk_read_bytes_per_s=rate(rows.disk_read),
        network_read_bytes_per_s=rate(rows.network_read),
    )


def cores_used(rank: Rank) -> float:
    """By the rank, its workers and the programs that they run."""
    return _cores_used(rank.timeline.processes, rank.timeline.cpu, rank) + _program_cores(rank)


def training_processes(rank: Rank) -> int:
    """On its host during its loop, itself included."""
    training = (each for each in rank.timeline.host.processes if each.environment and not each.is_worker)
    middle = (rank.start + rank.end) / 2
    return max(1, sum(each.started < middle < each.last_heard for each in training))


def _program_cores(rank: Rank) -> float:
    return sum(float(loader.batches.program_cpu.sum()) for loader in rank.loaders) / rank.loop_s


def _cores_used(processes: Sequence[Process], totals: CpuTotals, rank: Rank) -> float:
    seconds = np.nansum(growth_by(totals.process, totals.time, totals.cpu, len(processes), rank.start, rank.end))
    is_new = np.array([each.is_worker and rank.start < each.started < rank.end for each in processes], dtype=bool)
    before_first_record = -max_by(totals.process, -totals.cpu, len(processes))
    seconds += np.nansum(before_first_record[is_new])
    # No record can cover a worker's last moments, in which the system frees its memory.
    for loader in rank.loaders:
        lasted = (loader.teardowns.end - loader.teardowns.start).clip(max=_LONGEST_EXIT_S)
        seconds += float((lasted * loader.epochs.workers[loader.teardowns.epoch]).sum()) / 2
    return float(seconds) / rank.loop_s


def _busy_cores(monitor: Monitor, rank: Rank) -> float | None:
    """From samples inside the loop only: start-up and shutdown are busy in their own way."""
    rows = monitor.host
    rows = rows[(rows.time >= rank.start) & (rows.time <= rank.end)]
    return float((rows.busy[-1] - rows.busy[0]) / (rows.time[-1] - rows.time[0])) if len(rows) > 1 else None


def process_use(rank: Rank) -> list[ProcessUse]:
    """The job's processes on the rank's host that the monitor saw during the loop, the busiest first."""
    monitor = rank.monitor
    if monitor is None:
        return []
    roles = process_roles(rank)
    rows = monitor.processes
    rows = rows[(rows.time >= rank.start) & (rows.time <= rank.end)]
    pids, process = np.unique(rows.pid, return_inverse=True)
    private, anonymous = (max_by(process, nbytes, len(pids)).tolist() for nbytes in (rows.private, rows.anonymous))
    cpu, read = (
        [
            None if math.isnan(rise) else max(0.0, rise) / rank.loop_s
            for rise in growth_by(process, rows.time, totals, len(pids), rank.start, rank.end).tolist()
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


def process_roles(rank: Rank) -> dict[int, str]:
    """By process id, for the rank's host."""
    recorded = (each for each in rank.timeline.host.processes if each is not rank.launcher)
    roles = {each.pid: "worker" if each.is_worker else "trainer" for each in recorded}
    return {**rank.monitor.programs, **roles} if rank.monitor else roles


def _rate(times: Array, totals: Array, rank: Rank) -> float | None:
    rise = growth(times, totals, rank.start, rank.end)
    return None if rise is None else max(0.0, rise) / rank.loop_s


def _around(times: Array, rank: Rank) -> slice:
    first, last = np.searchsorted(times, [rank.start, rank.end])
    return slice(max(0, first - 1), last + 1)


def _least(values: Array) -> int | None:
    return int(values[values >= 0].min()) if np.any(values >= 0) else None
