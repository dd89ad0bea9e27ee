"""Plays one stretch of the loop's script."""

from __future__ import annotations

from typing import NamedTuple

from unstall.simulation.costs import Costs
from unstall.simulation.engine import Engine, Process
from unstall.simulation.iterators import InProcess, WithWorkers
from unstall.simulation.plans import plans_for
from unstall.simulation.scenario import Scenario
from unstall.simulation.script import Call, Stretch, Work


class HostWork(NamedTuple):
    """How the loop's time outside loaders divides, when it need not wait for a core."""

    on_cpu: float
    asleep: float
    threads: float  # that work while it is on CPU


class Player:
    def __init__(self, stretch: Stretch, costs: list[Costs], scenario: Scenario, host: HostWork) -> None:
        self.seconds = 0.0
        self.lost = [0.0] * len(costs)  # for each loader
        self._stretch, self._costs, self._scenario, self._host = stretch, costs, scenario, host
        self._engine = Engine(scenario.cores)
        self._device_free_at = 0.0
        self._process = self._train()

    def play(self) -> Player:
        self._engine.run(self._process)
        return self

    def _train(self) -> Process:
        stretch, engine, setups = self._stretch, self._engine, self._scenario.setups
        plans = [
            plans_for(costs, setups[number], stretch.calls[stretch.calls.loader == number])
            for number, costs in enumerate(self._costs)
        ]
        iterators: dict[int, InProcess] = {}  # by plan
        counted_from = 0.0
        yield from self._work(stretch.before)
        for place, (call, loader, epoch, then) in enumerate(stretch.actions):
            if place == stretch.lead_in > 0:
                counted_from, self.lost = self._finish(), [0.0] * len(self.lost)
            plan, setup, idle_from = plans[loader][epoch], setups[loader], self._finish()
            if id(plan) not in iterators:
                kind = WithWorkers if setup.workers else InProcess
                iterators[id(plan)] = kind(engine, self._costs[loader], setup, plan)
                yield from iterators[id(plan)].open(self._process)
            iterator = iterators[id(plan)]
            is_joined = setup.one_iterator or (setup.across_epochs and setup.workers)
            if call == Call.NEXT:
                yield from iterator.next()
            elif call != Call.OPEN and not is_joined:
                if call == Call.END and plan.runs_out:
                    yield from iterator.end()
                yield from iterator.close()
            self.lost[loader] += max(0.0, engine.now - idle_from)
            has_no_shared_batch = call == Call.NEXT and not setup.workers
            yield from self._work(then, self._costs[loader].handoff.unmapping * has_no_shared_batch)
        self.seconds = self._finish() - counted_from

    def _finish(self) -> float:
        """When the host, and the work that it has queued, are both done."""
        return max(self._engine.now, self._device_free_at)

    def _work(self, parts: tuple[Work, ...], spared: float = 0.0) -> Process:
        """`spared` is recorded loop code that does not happen in this scenario."""
        engine, speed = self._engine, self._scenario.device_speed
        on_cpu, asleep, threads = self._host
        for useful, other, lead, device, syncs in parts:
            other, spared = max(0.0, other - spared), max(0.0, spared - other)
            if device:
                self._device_free_at = max(self._device_free_at, engine.now + lead) + device / speed
            # A faster device does not make the host queue its work any faster.
            seconds = other + (useful if device else useful / speed)
            yield engine.main_cpu, seconds * on_cpu, threads
            yield engine.sleep, seconds * asleep, 0
            if syncs:
                yield engine.sleep, self._device_free_at - engine.now, 0
