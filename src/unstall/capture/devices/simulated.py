"""An asynchronous device made of a clock, for trying hidden and exposed waits on any machine.

A script calls `device.launch(seconds)` where it would queue a kernel, and `device.synchronize()` where it would
read a result.
"""

from __future__ import annotations

import time
from collections.abc import Callable


class SimulatedDevice:
    name = "simulated"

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

    def synchronize(self, event: int | None = None) -> None:
        """Wait for an event, or for all queued work."""
        self._sleep(max(0, (event or self._busy_until) - self._now_ns()) / 1e9)

    def record(self) -> int:
        return max(self._busy_until, self._now_ns())

    def finished_at(self, event: object) -> int | None:
        assert isinstance(event, int)
        return event if event <= self._now_ns() else None


device = SimulatedDevice()
