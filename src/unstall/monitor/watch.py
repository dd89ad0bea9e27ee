"""Samples a host and one job on it until told to stop."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
import time

import psutil

from unstall.monitor.gpus import Gpus
from unstall.monitor.host import Host
from unstall.monitor.processes import ProcessTree
from unstall.store import notes
from unstall.store.cap import DEFAULT_CAP, DiskCap
from unstall.store.writer import Writer
from unstall.timeline import facts

SHORTEST_INTERVAL_S = 0.25
LONGEST_INTERVAL_S = 5.0
SAMPLES_BEFORE_SLOWING = 40
CPU_BUDGET = 0.01
_CLOSE_S = 2.0


class Monitor:
    """It has a file of its own, which also holds the launcher's notes."""

    def __init__(self, folder: str, max_disk: int = DEFAULT_CAP) -> None:
        process = notes.Process(platform.node(), os.getpid(), os.getppid(), time.time(), platform.python_version())
        self.writer = Writer(folder, process, time.monotonic_ns())
        self._disk = DiskCap(self.writer, max_disk, is_monitor=True)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, root: int) -> None:
        self._thread = threading.Thread(target=self._run, args=(root,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(_CLOSE_S)

    def _run(self, root: int) -> None:
        try:
            self._sample_until_stopped(root)
        except (OSError, psutil.Error, ValueError, NotImplementedError) as error:
            self.writer.note(facts.Problem("monitor", f"{type(error).__name__}: {error}"))
            self._flush()
            self._stopping.wait()
        self._flush(last=True)
        self._disk.close()

    def _sample_until_stopped(self, root: int) -> None:
        host, tree, started = Host(), ProcessTree(root, self.writer), time.monotonic()
        self.writer.note(host.describe())
        gpus = Gpus(self.writer)
        while True:
            cpu = time.thread_time()
            host.sample(self.writer.stream(0))
            gpus.sample()
            if self._stopping.is_set():
                return
            budgeted_apart = tree.sample()
            self._flush()
            self._disk.enforce()
            by_age = min(LONGEST_INTERVAL_S, (time.monotonic() - started) / SAMPLES_BEFORE_SLOWING)
            by_cost = (time.thread_time() - cpu - budgeted_apart) / CPU_BUDGET
            self._stopping.wait(max(SHORTEST_INTERVAL_S, by_age, by_cost))

    def _flush(self, *, last: bool = False) -> None:
        with contextlib.suppress(OSError):  # the next flush tries again
            self._disk.flush(last=last)
