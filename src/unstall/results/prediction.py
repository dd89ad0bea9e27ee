"""Predicts a change from the recording alone."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

from unstall.analysis.caveats import untimed_reason
from unstall.analysis.host.usage import NOTICEABLE_STEAL
from unstall.analysis.job import Job
from unstall.analysis.loaders.storage import waits_for_storage
from unstall.diagnosis.effects import SETTING_OF, obstacle_to, side_effects
from unstall.errors import UnstallError
from unstall.obstacles import obstacles_to
from unstall.settings import Setting, needs_workers, settings_for
from unstall.simulation.costs import Costs
from unstall.simulation.gain import seconds_range, why_unreliable
from unstall.simulation.model import Replay
from unstall.simulation.scenario import Scenario, Setup
from unstall.wording import figure, percent

_FIELD_OF = {name: field for field, name in SETTING_OF.items()}


class Declined(Exception):
    pass


@dataclass(frozen=True)
class Change:
    settings: list[Setting] = field(default_factory=list)
    cores: float | None = None
    device_speed: float = 1.0
    free_loading: bool = False

    def __str__(self) -> str:
        parts = [str(setting) for setting in self.settings]
        parts += [f"{self.cores:g} cores"] if self.cores else []
        parts += [f"a device {self.device_speed:g} times as fast"] * (self.device_speed != 1)
        parts += ["loading free"] * self.free_loading
        return ", ".join(parts) or "no change"


@dataclass(frozen=True)
class Prediction:
    """Field names are the keys of `whatif --json`. Speed-ups are loop time now over loop time after."""

    change: str
    loop_s: float
    replay_error: float | None  # of the recorded settings, as a share of the loop
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    predicted_loop_s: float | None = None
    loading_share: float | None = None  # of the loop that is lost to loaders now
    predicted_loading_share: float | None = None
    declined: str | None = None
    notes: list[str] = field(default_factory=list)


def predict(job: Job, change: Change) -> Prediction:
    if not job.is_timed:
        return Prediction(str(change), job.loop_s, None, declined=untimed_reason(job))
    return predict_with([Replay(rank) for rank in job.detailed], change)


def predict_with(replays: list[Replay], change: Change) -> Prediction:
    _check_names(replays, change)
    slowest = max(replays, key=lambda replay: replay.own_s)
    loop_s = slowest.rank.loop_s
    unanswered = Prediction(str(change), loop_s, max((replay.error for replay in replays), key=abs))
    notes: list[str] = []
    try:
        if reason := next(filter(None, map(why_unreliable, replays)), None):
            raise Declined(reason)
        scenarios = {replay: scenario_of(replay, change, notes) for replay in replays}
    except Declined as reason:
        return dataclasses.replace(unanswered, declined=str(reason))
    # Ranks go at the pace of the slowest, and what even that one waited for its peers stays.
    ranges = [seconds_range(replay, scenario) for replay, scenario in scenarios.items()]
    likely, best, worst = (max(seconds) + loop_s - slowest.own_s for seconds in zip(*ranges, strict=True))
    after = max(sum(replay.play(scenario).lost) / (1 + replay.error) for replay, scenario in scenarios.items())
    return dataclasses.replace(
        unanswered,
        speedup=loop_s / likely,
        low=loop_s / worst,
        high=loop_s / best,
        predicted_loop_s=likely,
        loading_share=max(sum(costs.loader.lost_s for costs in replay.costs) for replay in replays) / loop_s,
        predicted_loading_share=after / likely,
        notes=list(dict.fromkeys(notes)),
    )


def scenario_of(replay: Replay, change: Change, notes: list[str]) -> Scenario:
    """Adds to `notes` what the user should know about it."""
    if (change.settings or change.free_loading) and not replay.costs:
        raise Declined("No loader of this run was recorded in enough detail to replay it.")
    setups = [_setup_of(replay, costs, change.settings, notes) for costs in replay.costs]
    if change.free_loading:
        setups = [dataclasses.replace(setup.free(), start=0) for setup in setups]
    cores = replay.recorded.cores
    if change.cores:
        is_pinned = cores.for_workers < cores.count
        cores = dataclasses.replace(
            cores, count=change.cores, for_workers=min(change.cores, cores.for_workers if is_pinned else change.cores)
        )
        notes += [f"The workers stay pinned to {cores.for_workers:g} of them."] * is_pinned
        notes += ["The model's own threads are taken to run no faster on more cores."] * (replay.host.threads > 1.5)
    if change.device_speed != 1 and replay.rank.device != "cpu":
        notes.append("The host is taken to queue work as fast as it did, which may be less than it could.")
    if (foreign := replay.processors.host.foreign_cores) >= 0.5:
        notes.append(f"Other programs used {figure(foreign)} cores during the run, and are taken to go on.")
    if (stolen := replay.processors.host.stolen_share) >= NOTICEABLE_STEAL:
        notes.append(f"The virtual machine's host took {percent(stolen)} of the run's time, which widens the range.")
    return Scenario(tuple(setups), cores, change.device_speed)


def _setup_of(replay: Replay, costs: Costs, settings: list[Setting], notes: list[str]) -> Setup:
    loader, now = costs.loader, costs.recorded
    values = settings_for(settings, loader.name) if loader.settings.is_dataloader else {}
    if "pin_memory" in values:
        raise Declined("The replay does not model pin_memory: try it with `unstall run --set`.")
    workers = values.get("num_workers", now.workers)
    if not workers and any(needs_workers(name, value) for name, value in values.items()):
        notes.append(f"The {loader.name} loader has no workers, and is left unchanged.")
        return now
    rank = replay.rank
    for obstacle in obstacles_to(
        loader.settings, values, ranks=rank.world_size, trains_alone=_trains_alone(replay, costs)
    ):
        why = f"The {loader.name} loader cannot take {obstacle.setting}={values[obstacle.setting]}: {obstacle.reason}."
        others = [each for each in replay.costs if settings_for(settings, each.loader.name)]
        if costs is max(others, key=lambda each: each.loader.lost_s):
            raise Declined(f"{why} {obstacle.edit}.")
        notes.append(f"{why} It is left unchanged.")
        return now
    setup: Setup = dataclasses.replace(now, **{_FIELD_OF[name]: value for name, value in values.items()})  # type: ignore[arg-type]
    if setup.keeps_workers and costs.is_rebuilt:
        notes.append(f"The {loader.name} loader is made anew for each epoch, so its workers cannot persist.")
        setup = dataclasses.replace(setup, keeps_workers=False)
    if loader.settings.iterable and setup.keeps_workers and not now.keeps_workers:
        notes.append(f"What {loader.name} does before its first batch may be done again each epoch, even then.")
    if setup.workers > now.workers and waits_for_storage(loader) and costs.lanes != math.inf:
        notes.append(
            "The store is taken to serve more workers as fast as these, which this run cannot show."
            if costs.lanes is None
            else "The store is saturated: more workers only share its speed."
        )
    notes += side_effects(costs, setup)
    if obstacle_to(rank, loader, **values):  # what the recording shows, a job that is starting does not
        notes.append(f"The {loader.name} loader is not shuffled, so `--set` gives up its order only with --force.")
    return setup


def _trains_alone(replay: Replay, costs: Costs) -> bool | None:
    """Batches of two loaders that are read side by side may be paired by position."""
    if not replay.rank.trains_on(costs.loader):
        return False
    return sum(map(replay.rank.trains_on, replay.rank.loaders)) == 1 or None


def _check_names(replays: list[Replay], change: Change) -> None:
    names = sorted({loader.name for replay in replays for loader in replay.rank.loaders})
    for setting in change.settings:
        if setting.loader is not None and not any(map(setting.is_for, names)):
            raise UnstallError(f"This run has no loader named {setting.loader}: it has {', '.join(names) or 'none'}.")
