"""The host's monitor, for a job that no `unstall run` has started on this host."""

from __future__ import annotations

import contextlib
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.options import BOOT_FOLDER, OPTIONS_VARIABLE, RUN_VARIABLE, Options
from unstall.capture.recorder import Recorder
from unstall.capture.state.identity import launcher_in, this_rank
from unstall.capture.state.track import Track

MONITOR_VARIABLE = "UNSTALL_START_MONITOR"
_EXIT_S = 5
_HOLDS_OUR_PACKAGE = os.path.normpath(os.path.join(BOOT_FOLDER, "..", "..", ".."))


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    if os.environ.get(MONITOR_VARIABLE):
        with contextlib.suppress(OSError):  # the first write then fails, and says why
            os.makedirs(recorder.options.folder, exist_ok=True)
        recorder.watch_steps(guard, lambda _: _HostMonitor(recorder.options, guard))


class _HostMonitor:
    """Every rank makes one at its first step, and the first of each host to make the lock file runs the monitor."""

    def __init__(self, options: Options, guard: Guard) -> None:
        self._running = contextlib.ExitStack()
        self._pid = os.getpid()
        self._starting = threading.Thread(target=guard.guarded(self._start), args=(options,), daemon=True)
        self._starting.start()

    def _start(self, options: Options) -> None:
        rank = this_rank()
        has_siblings = (rank is not None and rank.world_size > 1) or launcher_in(os.environ) == "Ray"
        lock = os.path.join(options.folder, f"monitor-{platform.node()}-{rank.attempt if rank else 0}")
        try:
            open(lock, "x").close()
        except FileExistsError:
            return
        self._running.callback(os.remove, lock)
        self._running.enter_context(monitoring(options, os.getppid() if has_siblings else self._pid))

    def step_begins(self, _track: Track, _evaluating: bool, /) -> None:
        """The monitor keeps its own time."""

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._starting.join(_EXIT_S)
            self._running.close()


@contextlib.contextmanager
def monitoring(options: Options, root: int) -> Iterator[None]:
    """Samples this host, and the processes from `root` down, for the length of the block."""
    environment = {name: value for name, value in os.environ.items() if name not in (RUN_VARIABLE, OPTIONS_VARIABLE)}
    environment["PYTHONPATH"] = os.pathsep.join([*filter(None, sys.path), _HOLDS_OUR_PACKAGE])
    try:
        monitor = subprocess.Popen(
            [sys.executable, "-m", "unstall.monitor", options.folder, str(root), str(options.max_disk)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a notebook's interrupt
        )
    except OSError:
        yield  # the report says that no monitor ran
        return
    try:
        yield
    finally:
        # A byte, since forked workers hold the pipe open and closing our end would not reach the monitor.
        with contextlib.suppress(subprocess.TimeoutExpired):
            monitor.communicate(b"\n", timeout=_EXIT_S)
        monitor.kill()
