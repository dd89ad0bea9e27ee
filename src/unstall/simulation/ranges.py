"""The range in which the time of a replayed loop is likely to lie."""

from __future__ import annotations

from unstall.simulation.model import Replay
from unstall.simulation.processors import POOL_THREADS
from unstall.simulation.scenario import Scenario

# Shares of the predicted loop time. Two runs of one script differ by about the first.
_NOISE = 0.05
_OF_THE_CHANGE = 0.10
_FOR_EACH_GUESS = 0.04
_WIDEST = 0.6


def seconds_range(replay: Replay, scenario: Scenario) -> tuple[float, float, float]:
    """The likely time of the loop, the least and the most."""
    likely = replay.seconds(scenario)
    bounds = [likely, *map(replay.seconds, _other_readings(replay, scenario))]
    change = abs(likely - replay.own_s) / max(likely, replay.own_s)
    spread = _NOISE + abs(replay.error) / 2 + _OF_THE_CHANGE * change + _FOR_EACH_GUESS * _guesses(replay, scenario)
    spread = 1 + min(spread + replay.processors.host.stolen_share, _WIDEST)
    return max(likely, 1e-6), max(min(bounds) / spread, 1e-6), max(max(bounds) * spread, 1e-6)


def _other_readings(replay: Replay, scenario: Scenario) -> list[Scenario]:
    """What the recording leaves open."""
    readings = []
    for number, (costs, setup) in enumerate(zip(replay.costs, scenario.setups, strict=True)):
        if costs.loader.settings.iterable and setup.keeps_workers and not costs.recorded.keeps_workers:
            readings.append(scenario.with_setup(number, head_is_kept=True))
    return readings


def _guesses(replay: Replay, scenario: Scenario) -> float:
    """How many things the prediction rests on that were not measured."""
    processors = replay.processors
    guesses = min(2.0, scenario.cores.neighbours - processors.other_ranks)
    for costs, setup in zip(replay.costs, scenario.setups, strict=True):
        guesses += setup.workers > 0 and not costs.recorded.workers
        # Whether malloc reuses the memory of large batches is up to the order in which it is freed.
        guesses += 2 * (not setup.workers and costs.handoff.private_copy > 0)
        # A model that computes on CPU shares caches and memory with the workers, besides cores.
        guesses += 2 * (setup.workers != costs.recorded.workers and replay.host.on_cpu > 0.5)
        # A pool of threads that loses a core slows by more than its share, since all wait for the last.
        guesses += 2 * (
            setup.workers != costs.recorded.workers and max(replay.host.threads, costs.threads) > POOL_THREADS
        )
    return max(0.0, guesses) + (scenario.device_speed != 1) + (scenario.cores.count != processors.cores.count)
