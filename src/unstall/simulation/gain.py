"""From two replays to a speed-up and the range in which it is likely to lie."""

from __future__ import annotations

import dataclasses

from unstall.diagnosis.effects import obstacle_to
from unstall.diagnosis.finding import Gain
from unstall.simulation.model import Replay
from unstall.simulation.scenario import Cores, Scenario
from unstall.wording import counted, duration, percent

LARGEST_ERROR = 0.25
SHORTEST_LOOP_S = 0.2
FEWEST_STEPS = 8
# Shares of the predicted loop time. Two runs of one script differ by about the first.
_NOISE = 0.05
_OF_THE_CHANGE = 0.10
_FOR_EACH_GUESS = 0.04
_WIDEST = 0.6
MOST_WORKERS_A_CORE = 8
MOST_WORKERS = 64
# A setting this close to the best is as good.
AS_GOOD = 0.03


def why_unreliable(replay: Replay) -> str | None:
    rank = replay.rank
    if rank.loop_s < SHORTEST_LOOP_S or len(rank.steps) < FEWEST_STEPS:
        length = f"{counted(len(rank.steps), 'step')} in {duration(rank.loop_s)}"
        return f"The run is too short to predict from ({length}): record more of it."
    if abs(replay.error) > LARGEST_ERROR:
        return (
            f"Replaying the recorded settings is {percent(abs(replay.error))} off the run itself, so something that "
            "the replay does not know decides its speed: try the change with `unstall run --set`."
        )
    return None


def gain_of(replay: Replay, scenario: Scenario) -> Gain | None:
    """For the rank's own loop. Its waits for other ranks are taken to stay."""
    if why_unreliable(replay):
        return None
    loop_s = replay.rank.loop_s
    likely, best, worst = (seconds + loop_s - replay.own_s for seconds in seconds_range(replay, scenario))
    return Gain(loop_s / likely, loop_s / worst, loop_s / best)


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
        guesses += 2 * (setup.workers != costs.recorded.workers and max(replay.host.threads, costs.threads) > 1.5)
    return max(0.0, guesses) + (scenario.device_speed != 1) + (scenario.cores.count != processors.cores.count)


def most_workers(cores: Cores) -> int:
    return min(MOST_WORKERS, MOST_WORKERS_A_CORE * max(1, round(cores.for_workers)))


def with_best_workers(replay: Replay, scenario: Scenario, loader: int, only_safe: bool = True) -> Scenario:
    """The fewest workers, no fewer than now, that do about as well as any number."""
    costs, setup = replay.costs[loader], scenario.setups[loader]
    most = most_workers(scenario.cores)
    if not costs.loader.settings.is_dataloader:
        most = 1  # a thread that fetches ahead
    if not setup.workers and len(costs.loader.epochs) > 1:
        is_unsafe = obstacle_to(replay.rank, costs.loader, num_workers=1, persistent_workers=True) is not None
        setup = dataclasses.replace(setup, keeps_workers=not costs.is_rebuilt and not (is_unsafe and only_safe))
    best = scenario
    for count in (count for count in (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64) if setup.workers < count <= most):
        if only_safe and obstacle_to(replay.rank, costs.loader, num_workers=count):
            break
        candidate = scenario.with_setup(loader, setup, workers=count)
        if replay.play(candidate).seconds < replay.play(best).seconds * (1 - AS_GOOD):
            best = candidate
        elif count >= 2 * max(1, best.setups[loader].workers):
            break
    return best
