"""CPU, memory and reads of each process of the job."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict

import psutil

from unstall.store import notes
from unstall.store.tables import PROCESSES
from unstall.store.writer import Writer
from unstall.timeline.codes import UNKNOWN

# Counting private pages walks a process's page tables, so it gets at most this share of the time.
PRIVATE_MEMORY_BUDGET = 0.0025


class Family:
    """A process and its descendants. Only new processes are asked for their parent, since a host may run thousands."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._seen: set[int] = set()
        self._members: dict[int, psutil.Process] = {}

    def members(self) -> list[psutil.Process]:
        running = set(psutil.pids())
        new, self._seen = running - self._seen, running
        children = defaultdict(list)
        for pid in sorted(new):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                children[None if pid == self._root else process.ppid()].append(process)
        parents: list[int | None] = [None, *self._members]
        self._members = {pid: process for pid, process in self._members.items() if pid in running}
        while parents:
            for process in children.pop(parents.pop(), ()):
                self._members[process.pid] = process
                parents.append(process.pid)
        return list(self._members.values())


class ProcessTree:
    def __init__(self, root: int, writer: Writer) -> None:
        self._family = Family(root)
        self._writer = writer
        self._named: set[int] = set()
        self._private_due = 0.0

    def sample(self) -> float:
        """Returns the time spent on private memory, which has its own budget."""
        start = time.monotonic()
        with_private = start >= self._private_due
        members = [process for process in self._family.members() if process.pid != os.getpid()]
        for process in members:
            with contextlib.suppress(psutil.Error), process.oneshot():
                self._sample_one(process, with_private)
        self._named.intersection_update(process.pid for process in members)
        if not with_private:
            return 0.0
        spent = time.monotonic() - start
        self._private_due = start + spent / PRIVATE_MEMORY_BUDGET
        return spent

    def _sample_one(self, process: psutil.Process, with_private: bool) -> None:
        if process.pid not in self._named:
            self._named.add(process.pid)
            self._writer.note(notes.Command(process.pid, process.name()))
        cpu, memory = process.cpu_times(), process.memory_info()
        private = read = disk_read = UNKNOWN
        with contextlib.suppress(psutil.AccessDenied, AttributeError):
            private = process.memory_full_info().uss if with_private else UNKNOWN
            reads = process.io_counters()
            read, disk_read = getattr(reads, "read_chars", UNKNOWN), reads.read_bytes
        self._writer.stream(0).add(
            PROCESSES,
            *(time.monotonic_ns(), process.pid, (cpu.user + cpu.system) * 1e9),
            *(memory.rss - getattr(memory, "shared", 0), private, read, disk_read, process.num_threads()),
        )
