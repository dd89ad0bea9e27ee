"""A training loop whose model is a sleep: the host waits and the GIL is free, as with a GPU at work."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.analysis.statistics import distribution
from unstall.errors import UnstallError
from unstall.experiments.bench.results import Timing
from unstall.experiments.harness.step import oversleep_s


@dataclass(frozen=True)
class Loop:
    epochs: int
    warmup: int
    count_samples: Callable[[int, Any], int]
    """Of a batch, given its position in the epoch."""
    clock: Callable[[], float] = time.perf_counter
    sleep: Callable[[float], None] = time.sleep

    def run(self, batches: Iterable[Any], step_ms: float, before_epoch: Callable[[], None] = lambda: None) -> Timing:
        """Warm-up is a pass of its own, so that every timed epoch has its start. `before_epoch` is off the clock."""
        step_s = step_ms / 1e3
        pause_s = max(0.0, step_s - oversleep_s(self.clock, self.sleep))
        if self.warmup:
            before_epoch()
            for _ in itertools.islice(batches, self.warmup):
                self.sleep(pause_s)
        fetches: list[float] = []
        steps: list[float] = []
        samples = 0
        for _ in range(self.epochs):
            before_epoch()
            samples += self._run_epoch(batches, pause_s, fetches, steps)
        wall_s = sum(fetches) + sum(steps)
        busy_s = sum(min(taken, step_s) for taken in steps)
        fetch, step = (distribution(np.array(seconds) * 1e3) for seconds in (fetches, steps))
        return Timing(step_ms, len(steps), samples, wall_s, busy_s / wall_s, samples / wall_s, fetch, step)

    def _run_epoch(self, batches: Iterable[Any], pause_s: float, fetches: list[float], steps: list[float]) -> int:
        samples, position = 0, -1
        ready = self.clock()
        for position, batch in enumerate(batches):
            samples += self.count_samples(position, batch)
            arrived = self.clock()
            fetches.append(arrived - ready)
            self.sleep(pause_s)
            ready = self.clock()
            steps.append(ready - arrived)
        if position < 0:
            raise UnstallError("An epoch gave no batches: the data can be read only once.")
        fetches[-1] += self.clock() - ready
        return samples
