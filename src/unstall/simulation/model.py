"""One rank's recording, ready to be replayed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loaders.wrappers import loaders_at_fault
from unstall.analysis.rank import Rank
from unstall.simulation.costs import Costs, costs_of
from unstall.simulation.handoff import handoff_of
from unstall.simulation.lifecycle import lifecycle_of
from unstall.simulation.player import HostWork, Player
from unstall.simulation.processors import processors_of
from unstall.simulation.scenario import Scenario
from unstall.simulation.script import stretches_of
from unstall.timeline.codes import Category
from unstall.timeline.table import Array

# With more of its batches unrecorded than this, a loader's waits are replayed as they were.
_MOST_UNKNOWN_SHARE = 0.5
_IMPORTS_S = 2.0  # where the launch was not seen
_CALIBRATIONS = 2


@dataclass(frozen=True)
class Played:
    seconds: float
    lost: list[float]  # for each loader


class Replay:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.processors = processors_of(rank)
        launcher = rank.launcher
        self.machine = machine = launcher.machine if launcher else None
        startup_s = rank.loop_began - launcher.started if launcher and launcher.launch else _IMPORTS_S
        self.costs: list[Costs] = [
            costs_of(
                rank,
                loader,
                self.processors,
                lifecycle_of(loader, rank.timeline.processes, machine, self.processors.cores.for_workers, startup_s),
                handoff_of(loader, machine, self.processors.use.queueing, _after_batches(rank, loader)),
            )
            for loader in loaders_at_fault(rank)
            if _can_be_replayed(loader)
        ]
        self.recorded = Scenario(tuple(costs.recorded for costs in self.costs), self.processors.cores)
        self._stretches = stretches_of(rank, [costs.loader for costs in self.costs])
        self._played: dict[Scenario, Played] = {}

    @functools.cached_property
    def own_s(self) -> float:
        """The recorded loop without its waits for other ranks, which is what a replay covers."""
        return self.rank.loop_s - self.rank.lost_s + self.rank.own_lost_s

    @property
    def error(self) -> float:
        """How far replaying the recorded settings is from the recording, as a share of it."""
        return self.play(self.recorded).seconds / self.own_s - 1

    def play(self, scenario: Scenario) -> Played:
        if scenario not in self._played:
            self._played[scenario] = self._play(scenario, self.host)
        return self._played[scenario]

    def _play(self, scenario: Scenario, host: HostWork) -> Played:
        players = [Player(stretch, self.costs, scenario, host).play() for stretch in self._stretches]
        weights = np.array([stretch.weight for stretch in self._stretches])
        lost = weights @ np.array([player.lost for player in players])
        return Played(float(weights @ [each.seconds for each in players]), lost.tolist())

    def seconds(self, scenario: Scenario) -> float:
        """On the recording's scale: the recorded settings give exactly `own_s`."""
        return self.play(scenario).seconds / (1 + self.error)

    @functools.cached_property
    def host(self) -> HostWork:
        """A pool's threads spin while one of them waits for a core, and that CPU time is no part of their work."""
        host = self._measured_host()
        if self.recorded.cores.model_has_pool and host.on_cpu:
            asleep = host.asleep * (self.own_s - self.rank.in_loaders_s)

            def computing(scenario: Scenario, host: HostWork) -> float:
                played = self._play(scenario, host)
                return max(1e-9, played.seconds - sum(played.lost) - asleep)

            recorded = computing(self.recorded.with_cores(model_has_pool=False), host)
            for _ in range(_CALIBRATIONS):
                host = host._replace(
                    on_cpu=host.on_cpu * float(np.clip(recorded / computing(self.recorded, host), 0.5, 1))
                )
        return host

    def _measured_host(self) -> HostWork:
        use = self.processors.use
        outside = self.own_s - self.rank.in_loaders_s
        loaders = [loader for loader in self.rank.loaders if not loader.is_inner]
        in_next = sum(float(np.nansum(loader.next_calls.cpu)) for loader in loaders)
        in_iter = sum(float((loader.epochs.end - loader.epochs.start).sum()) for loader in loaders)
        cpu = min(max(0.0, use.cpu - in_next - in_iter / 2), outside)
        if outside <= 0 or cpu <= 0:
            return HostWork(0.0, 1.0, 1.0)
        asleep = max(0.0, 1 - cpu * (1 + use.queueing) / outside)
        threads = min(1 + use.other_threads_cpu / cpu, max(1.0, self.processors.cores.count))
        return HostWork(cpu / outside, asleep, threads)


def spans_after_batches(rank: Rank, loader: Loader) -> Array:
    return np.searchsorted(rank.spans.start, loader.delivered.end).clip(max=len(rank.spans) - 1)


def _after_batches(rank: Rank, loader: Loader) -> Array:
    spans = rank.spans[spans_after_batches(rank, loader)]
    return np.where(spans.category == Category.other, spans.end - spans.start, 0)


def _can_be_replayed(loader: Loader) -> bool:
    next_calls = loader.delivered
    if not len(loader.fetched) or not len(next_calls):
        return False
    return float(np.mean(next_calls.batch < 0)) <= _MOST_UNKNOWN_SHARE
