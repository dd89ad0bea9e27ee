"""A clock, and processes that sleep or share cores. A process is a generator of what it needs next."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator

from unstall.simulation.scenario import Cores


class Resource:
    """Its users all advance at one rate, so one virtual clock tells when each is done."""

    def __init__(self) -> None:
        self.clock = 0.0
        self.rate = 1.0
        self.load = 0.0
        self.users: list[tuple[float, int, float, Process]] = []


# A resource, the seconds needed at full rate, and how many threads work meanwhile. None: until woken.
Need = tuple[Resource, float, float] | None
Process = Iterator[Need]


class Engine:
    def __init__(self, cores: Cores) -> None:
        self.now = 0.0
        self.sleep, self.main_cpu, self.worker_cpu = Resource(), Resource(), Resource()
        self._resources = [self.sleep, self.main_cpu, self.worker_cpu]
        self._stores: dict[float, Resource] = {}
        self._cores = cores
        self._order = itertools.count()
        self._runnable: list[Process] = []

    def store(self, lanes: float | None) -> Resource:
        """Storage that serves this many readers at full speed, and shares that speed among any more."""
        if lanes is None or math.isinf(lanes):
            return self.sleep
        if lanes not in self._stores:
            self._resources.append(self._stores.setdefault(lanes, Resource()))
        return self._stores[lanes]

    def wake(self, process: Process) -> None:
        self._runnable.append(process)

    def run(self, main: Process) -> None:
        """Until `main` ends."""
        runnable = self._runnable = [main]
        while True:
            while runnable:
                process = runnable.pop()
                for need in process:
                    if need is None:
                        break
                    resource, seconds, threads = need
                    if seconds > 0:
                        resource.load += threads
                        heapq.heappush(resource.users, (resource.clock + seconds, next(self._order), threads, process))
                        break
                else:
                    if process is main:
                        return
            self._advance()

    def _advance(self) -> None:
        self._share_cores()
        for lanes, store in self._stores.items():
            store.rate = lanes / max(lanes, store.load)
        soonest, delay = self.sleep, math.inf
        for resource in self._resources:
            if resource.users and (left := (resource.users[0][0] - resource.clock) / resource.rate) < delay:
                soonest, delay = resource, left
        self.now += delay
        for resource in self._resources:
            resource.clock += delay * resource.rate
        _, _, threads, process = heapq.heappop(soonest.users)
        soonest.load = soonest.load - threads if soonest.users else 0.0
        self._runnable.append(process)

    def _share_cores(self) -> None:
        cores, workers, main = self._cores, self.worker_cpu, self.main_cpu
        runnable = min(workers.load, cores.for_workers) if cores.for_workers < cores.count else workers.load
        everyone = runnable + main.load + cores.neighbours
        main.rate = cores.count / everyone if everyone > cores.count else 1.0
        workers.rate = main.rate * runnable / workers.load if workers.load else 1.0
        if cores.model_has_pool and main.load > 1 and everyone > cores.count:
            # All of the pool wait for the thread that shares its core.
            main.rate = min(main.rate, 1 / min(2.0, 1 + everyone - cores.count))
