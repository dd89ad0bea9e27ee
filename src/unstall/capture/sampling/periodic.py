"""A background thread that the job does not see in `threading.enumerate()` and never has to join."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator

_GOLDEN_RATIO = 0.618_033_988_75


def uneven() -> Iterator[float]:
    """Factors for a pause, so that it cannot fall in step with the loop. They come from no generator of the job's."""
    phase = 0.0
    while True:
        phase = (phase + _GOLDEN_RATIO) % 1
        yield 0.5 + phase


class PeriodicThread:
    """Calls `tick` after each `pause()` seconds, with how late it woke in nanoseconds."""

    def __init__(self, pause: Callable[[], float], tick: Callable[[int], object]) -> None:
        self._pause = pause
        self._tick = tick
        self._run: _Run | None = None

    @property
    def native_id(self) -> int | None:
        return self._run.native_id if self._run else None

    def start(self) -> None:
        previous = self._run
        if previous is None or previous.stopping:
            self._run = _Run()
            _thread.start_new_thread(self._loop, (self._run, previous))

    def stop(self, timeout: float, finally_: Callable[[], object] | None = None) -> None:
        """End the thread, which first calls `finally_`. If it is stuck, give up on it after `timeout` seconds."""
        run = self._run
        if run is None or run.stopping:
            return
        run.stopping, run.last_call = True, finally_
        run.wake.release()
        if run.done.acquire(timeout=timeout):
            run.done.release()

    def wait_until_gone(self, timeout: float) -> None:
        """The system counts a thread for a moment after its last line has run."""
        deadline = time.monotonic() + timeout
        while os.path.exists(f"/proc/self/task/{self.native_id}") and time.monotonic() < deadline:
            time.sleep(0)

    def _loop(self, run: _Run, previous: _Run | None) -> None:
        run.native_id = _thread.get_native_id()
        with contextlib.suppress(AttributeError):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must wake the job's own threads
        try:
            if previous is not None:
                previous.done.acquire()
            while True:
                pause = self._pause()
                due = time.monotonic_ns() + int(pause * 1e9)
                if run.wake.acquire(timeout=pause):
                    break
                self._tick(time.monotonic_ns() - due)
            if run.last_call is not None:
                run.last_call()
        finally:
            run.done.release()


class _Run:
    def __init__(self) -> None:
        self.native_id: int | None = None
        self.stopping = False
        self.last_call: Callable[[], object] | None = None
        self.wake = _thread.allocate_lock()
        self.done = _thread.allocate_lock()
        self.wake.acquire()
        self.done.acquire()
