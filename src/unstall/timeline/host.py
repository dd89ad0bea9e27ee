"""What a host and its processes used over time. Running totals are seconds or bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unstall.timeline.facts import Gpu, Machine
from unstall.timeline.process import Process
from unstall.timeline.table import Floats, Instants, Integers


@dataclass(frozen=True, eq=False)
class CpuTotals(Instants):
    """Each process's own account, which misses none that was short-lived."""

    process: Integers
    thread: Integers  # the one that trains or fetches
    cpu: Floats
    thread_cpu: Floats
    run_queue: Floats  # that thread's wait for a core
    own_cpu: Floats  # of unstall's threads


@dataclass(frozen=True, eq=False)
class ReadTotals(Instants):
    process: Integers
    read: Integers
    disk_read: Integers
    opens: Integers  # of data files


@dataclass(frozen=True, eq=False)
class BlockedSamples(Instants):
    """What a fetch was found blocked on."""

    process: Integers
    blocker: Integers  # in `Timeline.blockers`


@dataclass(frozen=True, eq=False)
class HostReadings(Instants):
    busy: Floats  # a total, of the cores that the job may use
    throttled: Floats
    memory_free: Integers
    shm_free: Integers
    disk_read: Integers  # totals since boot
    network_read: Integers


@dataclass(frozen=True, eq=False)
class StolenTime(Instants):
    stolen: Floats  # the total for which a virtual machine's host ran something else on the job's cores


@dataclass(frozen=True, eq=False)
class ProcessReadings(Instants):
    pid: Integers
    cpu: Floats
    anonymous: Integers  # it counts the pages that are shared since a fork
    private: Integers  # it does not, and is read rarely
    read: Integers
    disk_read: Integers
    threads: Integers


@dataclass(frozen=True, eq=False)
class GpuReadings(Instants):
    gpu: Integers  # a Gpu's id
    utilization: Integers  # percent
    memory: Integers


@dataclass(frozen=True, eq=False)
class Monitor:
    """What was sampled from outside the job."""

    process: Process
    machine: Machine
    host: HostReadings = field(default_factory=HostReadings.of)
    stolen: StolenTime = field(default_factory=StolenTime.of)
    processes: ProcessReadings = field(default_factory=ProcessReadings.of)
    programs: Mapping[int, str] = field(default_factory=dict)  # by process id
    gpus: Sequence[Gpu] = ()
    gpu_readings: GpuReadings = field(default_factory=GpuReadings.of)
    why_no_gpus: str | None = None


@dataclass(frozen=True, eq=False)
class Host:
    processes: Sequence[Process] = ()  # all that were recorded there
    cpu: CpuTotals = field(default_factory=CpuTotals.of)  # its `process` indexes those
    monitors: Sequence[Monitor] = ()  # one for each launch
