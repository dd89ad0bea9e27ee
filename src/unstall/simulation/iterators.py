"""A DataLoader's iterator, simulated: torch's way of dispatching indices and taking batches back."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Generator, Iterator

from unstall.simulation.costs import Costs
from unstall.simulation.engine import Engine, Need, Process
from unstall.simulation.plans import Plan, Task
from unstall.simulation.scenario import Setup


class InProcess:
    """Each method is a piece of the training process."""

    def __init__(self, engine: Engine, costs: Costs, setup: Setup, plan: Plan) -> None:
        self._engine, self._costs, self._setup, self._plan = engine, costs, setup, plan
        self._sampler = itertools.cycle(plan.sampler or [0.0])
        self._tasks = iter(plan.tasks) if plan.runs_out else itertools.cycle(plan.tasks)

    def open(self, _main: Process) -> Process:
        if self._plan.is_opened_here:
            cpu, blocked = self._before_first_batch()
            yield self._sampling(self._plan.shuffling)
            yield self._engine.main_cpu, cpu, 1
            yield self._engine.sleep, blocked, 0

    def next(self) -> Process:
        cpu, blocked = next(self._tasks)
        yield self._sampling(next(self._sampler))
        yield self._engine.main_cpu, cpu, 1
        yield self._engine.sleep, blocked, 0

    def end(self) -> Process:
        yield self._engine.sleep, self._plan.tail, 0

    def close(self) -> Process:
        yield from ()

    def _sampling(self, seconds: float) -> Need:
        return (self._engine.main_cpu if self._costs.sampler_on_cpu else self._engine.sleep), seconds, 1

    def _before_first_batch(self) -> Task:
        once = self._setup.start * self._plan.has_new_workers
        cpu, blocked = self._plan.head
        return cpu + self._costs.first_use_cpu * once, blocked + self._costs.first_use_blocked * once


class _Worker:
    def __init__(self, stream: Iterator[Task]) -> None:
        self.stream = stream
        self.todo: deque[Task | None] = deque()  # None is the end of its stream
        self.done: deque[bool] = deque()  # False is the word that it has ended
        self.process: Process = iter(())
        self.is_idle = False


class WithWorkers(InProcess):
    def __init__(self, engine: Engine, costs: Costs, setup: Setup, plan: Plan) -> None:
        super().__init__(engine, costs, setup, plan)
        self._is_iterable = costs.loader.settings.iterable
        self._workers = [_Worker(stream) for stream in self._streams()]
        self._turn = deque(self._workers)
        self._arrivals: deque[_Worker] = deque()
        self._main: Process = iter(())
        self._main_waits = False
        self._running = 0
        self._is_closed = False

    def _streams(self) -> list[Iterator[Task]]:
        plan, count = self._plan, self._setup.workers
        if not self._is_iterable:
            return [self._tasks] * count
        shards: list[list[Task]] = [[] for _ in range(count)]
        for task, owner in zip(plan.tasks, plan.owners or itertools.count(), strict=False):
            shards[owner % count].append(task)
        if plan.runs_out:
            return [iter(shard) for shard in shards]
        return [itertools.cycle(shard if plan.owners else shard or plan.tasks) for shard in shards]

    def open(self, main: Process) -> Process:
        self._main = main
        lifecycle, plan, engine = self._costs.lifecycle, self._plan, self._engine
        starting = self._setup.start * plan.is_opened_here
        for worker in self._workers:
            yield engine.sleep, lifecycle.launch * starting * plan.has_new_workers, 0
            worker.process = self._work(worker)
            self._running += 1
            engine.wake(worker.process)
        if plan.is_opened_here:
            yield engine.sleep, lifecycle.resume * starting * (not plan.has_new_workers), 0
            yield self._sampling(plan.shuffling)
        for worker in self._workers * self._setup.prefetch:
            yield from self._dispatch(worker)

    def next(self) -> Process:
        worker = yield from self._next_delivery()
        handoff, share = self._costs.handoff, self._setup.handoff
        yield self._engine.main_cpu, handoff.receive_cpu * share, 1
        yield self._engine.sleep, handoff.receive_blocked * share, 0
        if worker is not None:
            yield from self._dispatch(worker)

    def end(self) -> Process:
        if self._is_iterable and not self._is_closed:
            yield from self._next_delivery()

    def close(self) -> Process:
        if self._is_closed:
            return
        self._is_closed = True
        for worker in self._workers:
            worker.todo.clear()
            self._rouse(worker)
        while self._running:
            yield from self._wait()

    def _dispatch(self, worker: _Worker) -> Process:
        task = next(worker.stream, None)
        if task is not None:
            yield self._sampling(next(self._sampler))
        if task is not None or self._is_iterable:
            worker.todo.append(task)
            self._rouse(worker)

    def _next_delivery(self) -> Generator[Need, None, _Worker | None]:
        """Returns the worker whose batch the loop takes, or None if all have ended."""
        while self._turn:
            while not (self._turn[0].done if self._setup.in_order else self._arrivals):
                yield from self._wait()
            worker = self._turn[0] if self._setup.in_order else self._arrivals.popleft()
            if worker.done.popleft():
                self._turn.rotate(-1)
                return worker
            self._turn.remove(worker)
        return None

    def _wait(self) -> Process:
        self._main_waits = True
        yield None

    def _rouse(self, worker: _Worker) -> None:
        if worker.is_idle:
            worker.is_idle = False
            self._engine.wake(worker.process)

    def _tell_main(self) -> None:
        if self._main_waits:
            self._main_waits = False
            self._engine.wake(self._main)

    def _work(self, worker: _Worker) -> Process:
        engine, lifecycle, setup, plan = self._engine, self._costs.lifecycle, self._setup, self._plan
        threads, store = 1 if setup.single_threaded else self._costs.threads, engine.store(self._costs.lanes)
        booting = setup.start * (plan.has_new_workers and plan.is_opened_here)
        yield engine.worker_cpu, lifecycle.boot_cpu * booting, 1
        yield engine.sleep, lifecycle.boot_blocked * booting, 0
        extra_cpu, extra_blocked = self._before_first_batch() if plan.is_opened_here else (0, 0)
        has_ended = False
        while not self._is_closed:
            if has_ended or not worker.todo:
                worker.is_idle = True
                yield None
                continue
            task = worker.todo.popleft()
            has_ended = task is None
            cpu, blocked = task or (0.0, 0.0)
            yield engine.sleep, plan.tail if has_ended else extra_blocked, 0
            yield store, blocked, 1
            yield engine.worker_cpu, cpu + extra_cpu * (not has_ended), threads
            extra_cpu = extra_blocked = 0
            worker.done.append(not has_ended)
            if not setup.in_order:
                self._arrivals.append(worker)
            self._tell_main()
        if not setup.keeps_workers:
            yield engine.worker_cpu, lifecycle.exit_cpu * setup.start, 1
            yield engine.sleep, lifecycle.linger * setup.tail, 0
        self._running -= 1
        self._tell_main()
