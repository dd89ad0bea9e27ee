"""An asynchronous device made of a clock, for trying hidden and exposed waits on any machine.

A script calls `device.launch(seconds)` where it would queue a kernel, `device.copy(...)` where it would move a batch,
and `device.synchronize()` where it would read a result.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence

from unstall.timeline import facts


class SimulatedDevice:
    note = facts.DeviceInfo("simulated")

    def __init__(
        self, now_ns: Callable[[], int] = time.monotonic_ns, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self.is_used = False
        self._now_ns = now_ns
        self._sleep = sleep
        self._busy_until = 0

    def launch(self, seconds: float) -> None:
        self.is_used = True
        self._busy_until = self.record() + int(seconds * 1e9)

    def copy(self, nbytes: int, seconds: float, *, pinned: bool = False, non_blocking: bool = False) -> None:
        """As on CUDA, the host runs on only if the copy is both pinned and non-blocking."""
        self.launch(seconds)
        if not (pinned and non_blocking):
            self._wait_for(self._busy_until)

    def synchronize(self, event: int | None = None) -> None:
        """Wait for an event, or for all queued work."""
        self._wait_for(event or self._busy_until)

    def _wait_for(self, instant: int) -> None:
        self._sleep(max(0, instant - self._now_ns()) / 1e9)

    def follow_current_stream(self) -> None:
        pass

    def is_on_followed_stream(self) -> bool:
        return True

    def record(self) -> int:
        return max(self._busy_until, self._now_ns())

    def finished_at(self, event: int) -> int | None:
        return event if event <= self._now_ns() else None

    def intervals(self, events: Sequence[int]) -> list[int] | None:
        return [end - start for start, end in itertools.pairwise(events)] if events[-1] <= self._now_ns() else None

    def memory(self) -> None:
        return None


device = SimulatedDevice()
