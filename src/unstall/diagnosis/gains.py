"""From two replays to a speed-up, and the number of workers that gives the best one."""

from __future__ import annotations

import dataclasses

from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Gain
from unstall.diagnosis.settings import obstacle_to
from unstall.messages import Message, message
from unstall.simulation.model import Replay
from unstall.simulation.ranges import seconds_range
from unstall.simulation.scenario import Cores, Scenario


def why_unreliable(replay: Replay) -> Message | None:
    rank = replay.rank
    if rank.loop_s < thresholds.SHORTEST_LOOP_S or len(rank.steps) < thresholds.FEWEST_STEPS:
        return message("declined.too_short", steps=len(rank.steps), seconds=rank.loop_s)
    if abs(replay.error) > thresholds.LARGEST_REPLAY_ERROR:
        return message("declined.replay_error", error=abs(replay.error))
    return None


def gain_of(replay: Replay, scenario: Scenario) -> Gain | None:
    """For the rank's own loop. Its waits for other ranks are taken to stay."""
    if why_unreliable(replay):
        return None
    loop_s = replay.rank.loop_s
    likely, best, worst = (seconds + loop_s - replay.own_s for seconds in seconds_range(replay, scenario))
    return Gain(loop_s / likely, loop_s / worst, loop_s / best)


def replayed_gain(loop_s: float, likely_s: float, least_s: float, most_s: float) -> Gain:
    """From savings in a replay of launches, with that replay's own error added."""
    gain, margin = Gain.from_savings(loop_s, likely_s, least_s, most_s), thresholds.LAUNCH_REPLAY_ERROR
    return Gain(gain.speedup, max(gain.low / (1 + margin), min(gain.low, 1)), gain.high * (1 + margin))


def most_workers(cores: Cores) -> int:
    return min(thresholds.MOST_WORKERS, thresholds.MOST_WORKERS_A_CORE * max(1, round(cores.for_workers)))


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
        if replay.play(candidate).seconds < replay.play(best).seconds * (1 - thresholds.AS_GOOD):
            best = candidate
        elif count >= 2 * max(1, best.setups[loader].workers):
            break
    return best
