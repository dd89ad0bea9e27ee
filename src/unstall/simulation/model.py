"""One rank's recording, ready to be replayed."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from unstall.analysis.job import Job
from unstall.analysis.ledger import Bucket
from unstall.analysis.loaders import Loader
from unstall.analysis.trainer import Trainer
from unstall.diagnosis.wrappers import loaders_at_fault
from unstall.simulation.costs import Costs, costs_of
from unstall.simulation.handoff import handoff_of
from unstall.simulation.lifecycle import lifecycle_of
from unstall.simulation.player import HostWork, Player
from unstall.simulation.processors import processors_of
from unstall.simulation.scenario import Scenario
from unstall.simulation.script import stretches_of
from unstall.store.columns import Array
from unstall.timeline import facts

# With more of its batches unrecorded than this, a loader's waits are replayed as they were.
_MOST_UNKNOWN_SHARE = 0.5
_IMPORTS_S = 2.0  # where the launch was not seen


@dataclass(frozen=True)
class Played:
    seconds: float
    lost: list[float]  # for each loader


class Replay:
    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.trainer = trainer
        self.processors = processors_of(job, trainer)
        monitor = job.monitor_of(trainer)
        machine = monitor.last(facts.Machine) if monitor else None
        startup_s = trainer.start - monitor.origin if monitor and job.launch else _IMPORTS_S
        self.costs: list[Costs] = [
            costs_of(
                loader,
                lifecycle_of(loader, trainer.logs, machine, self.processors.cores.for_workers, startup_s),
                handoff_of(loader, machine, self.processors.use.queueing, _after_pulls(trainer, loader)),
            )
            for loader in loaders_at_fault(trainer)
            if _can_be_replayed(loader)
        ]
        self.recorded = Scenario(tuple(costs.recorded for costs in self.costs), self.processors.cores)
        self._stretches = stretches_of(trainer, [costs.loader for costs in self.costs])
        self._played: dict[Scenario, Played] = {}

    @functools.cached_property
    def own_s(self) -> float:
        """The recorded loop without its waits for other ranks, which is what a replay covers."""
        return self.trainer.loop_s - self.trainer.lost_s + self.trainer.own_lost_s

    @property
    def error(self) -> float:
        """How far replaying the recorded settings is from the recording, as a share of it."""
        return self.play(self.recorded).seconds / self.own_s - 1

    def play(self, scenario: Scenario) -> Played:
        if scenario not in self._played:
            players = [Player(stretch, self.costs, scenario, self.host).play() for stretch in self._stretches]
            weights = np.array([stretch.weight for stretch in self._stretches])
            lost = weights @ np.array([player.lost for player in players])
            self._played[scenario] = Played(float(weights @ [each.seconds for each in players]), lost.tolist())
        return self._played[scenario]

    def seconds(self, scenario: Scenario) -> float:
        """On the recording's scale: the recorded settings give exactly `own_s`."""
        return self.play(scenario).seconds / (1 + self.error)

    @functools.cached_property
    def host(self) -> HostWork:
        use = self.processors.use
        outside = self.own_s - self.trainer.in_loaders_s
        loaders = [loader for loader in self.trainer.loaders if not loader.is_inner]
        in_pulls = sum(float(np.nansum(loader.pulls.cpu)) for loader in loaders)
        in_iter = sum(float((loader.epochs.end - loader.epochs.start).sum()) for loader in loaders)
        cpu = min(max(0.0, use.cpu - in_pulls - in_iter / 2), outside)
        if outside <= 0 or cpu <= 0:
            return HostWork(0.0, 1.0, 1.0)
        asleep = max(0.0, 1 - cpu * (1 + use.queueing) / outside)
        threads = min(1 + use.other_threads_cpu / cpu, max(1.0, self.processors.cores.count))
        return HostWork(cpu / outside, asleep, threads)


def segments_after_pulls(trainer: Trainer, loader: Loader) -> Array:
    return np.searchsorted(trainer.timeline.start, loader.delivered.end).clip(max=len(trainer.timeline) - 1)


def _after_pulls(trainer: Trainer, loader: Loader) -> Array:
    segments = trainer.timeline[segments_after_pulls(trainer, loader)]
    return np.where(segments.bucket == Bucket.other, segments.end - segments.start, 0)


def _can_be_replayed(loader: Loader) -> bool:
    pulls = loader.delivered
    if not len(loader.made) or not len(pulls):
        return False
    return float(np.mean(pulls.batch < 0)) <= _MOST_UNKNOWN_SHARE
