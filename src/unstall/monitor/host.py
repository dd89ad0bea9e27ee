"""The machine: what it is, how fast, and how busy."""

from __future__ import annotations

import mmap
import os
import shutil
import time

import psutil

from unstall.monitor.cgroup import ControlGroup
from unstall.store.tables import HOST, STOLEN
from unstall.store.writer import Stream
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN

SHM = "/dev/shm"
_LOOP_TURNS = 20_000
_SHARED_BYTES = 1 << 20
_TRIES = 3


class Host:
    def __init__(self) -> None:
        self._group = ControlGroup()
        self._affinity = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None

    def describe(self) -> facts.Machine:
        memory = psutil.virtual_memory().total
        return facts.Machine(
            cores=os.cpu_count() or 1,
            affinity=self._affinity,
            quota=self._group.quota(),
            memory_limit=min(memory, self._group.memory_limit() or memory),
            shm_size=shutil.disk_usage(SHM).total if os.path.isdir(SHM) else None,
            bytecode_s=min(_time_loop() for _ in range(_TRIES)),
            shared_byte_s=min(_time_shared_memory() for _ in range(_TRIES)),
        )

    def memory_free(self) -> int:
        available, in_group = psutil.virtual_memory().available, self._group.memory_free()
        return available if in_group is None else min(available, in_group)

    def shm_free(self) -> int | None:
        return shutil.disk_usage(SHM).free if os.path.isdir(SHM) else None

    def sample(self, stream: Stream) -> None:
        cores = psutil.cpu_times(percpu=True)
        ours = [times for core, times in enumerate(cores) if self._affinity is None or core in self._affinity]
        busy = sum(times.user + times.system + getattr(times, "nice", 0) for times in ours or cores)
        disks, shm_free = psutil.disk_io_counters(), self.shm_free()
        networks = [counters for name, counters in psutil.net_io_counters(pernic=True).items() if name != "lo"]
        stream.add(
            HOST,
            time.monotonic_ns(),
            busy * 1e9,
            self._group.throttled_ns(),
            self.memory_free(),
            UNKNOWN if shm_free is None else shm_free,
            disks.read_bytes if disks else UNKNOWN,
            sum(counters.bytes_recv for counters in networks),
        )
        if hasattr(cores[0], "steal"):
            stream.add(STOLEN, time.monotonic_ns(), sum(times.steal for times in ours or cores) * 1e9)


def _time_loop() -> float:
    start = time.perf_counter()
    for _ in range(_LOOP_TURNS):
        pass
    return (time.perf_counter() - start) / _LOOP_TURNS


def _time_shared_memory() -> float:
    filling = bytes(_SHARED_BYTES)
    start = time.perf_counter()
    with mmap.mmap(-1, _SHARED_BYTES) as shared:
        shared.write(filling)
    return (time.perf_counter() - start) / _SHARED_BYTES
