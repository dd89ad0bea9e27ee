"""Running totals that only `unstall.snapshot()` reads; the recording has the rows behind them."""

from __future__ import annotations

import threading
from collections import Counter

from unstall.capture.devices import Memory


class Totals:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sums: Counter[str] = Counter()
        self.most_memory: dict[int, Memory] = {}  # by moment
        self.is_device_timed = True
        self.at_reset: Counter[object] = Counter()

    def add(self, **amounts: int) -> None:
        with self.lock:
            for name, amount in amounts.items():
                self.sums[name] += amount

    def note_memory(self, moment: int, memory: Memory) -> None:
        with self.lock:
            self.most_memory[moment] = Memory(*map(max, memory, self.most_memory.get(moment, memory)))
