"""CPU, memory and reads of each process of the job."""

from __future__ import annotations

import contextlib
import os
import time

import psutil

from unstall.store import notes
from unstall.store.tables import PROCESSES, UNKNOWN
from unstall.store.writer import Writer

# Counting private pages walks a process's page tables, so it gets at most this share of the time.
PRIVATE_MEMORY_BUDGET = 0.0025


class ProcessTree:
    def __init__(self, root: int, writer: Writer) -> None:
        self._root = root
        self._writer = writer
        self._named: set[int] = set()
        self._private_due = 0.0

    def sample(self) -> float:
        """Returns the time spent on private memory, which has its own budget."""
        start = time.monotonic()
        with_private = start >= self._private_due
        members = self._members()
        for process in members:
            with contextlib.suppress(psutil.Error), process.oneshot():
                self._sample_one(process, with_private)
        self._named.intersection_update(process.pid for process in members)
        if not with_private:
            return 0.0
        spent = time.monotonic() - start
        self._private_due = start + spent / PRIVATE_MEMORY_BUDGET
        return spent

    def _members(self) -> list[psutil.Process]:
        try:
            root = psutil.Process(self._root)
            return [process for process in (root, *root.children(recursive=True)) if process.pid != os.getpid()]
        except psutil.Error:
            return []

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
