"""Predicts a change from the recording alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.loaders.storage import waits_for_storage
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Gain
from unstall.diagnosis.gains import replayed_gain, why_unreliable
from unstall.diagnosis.settings import SETTING_OF, obstacle_to, side_effects
from unstall.errors import UnstallError
from unstall.messages import Message, message
from unstall.obstacles import obstacles_to
from unstall.settings import Setting, needs_workers, settings_for
from unstall.simulation.costs import Costs
from unstall.simulation.launches import Edit, LaunchReplay
from unstall.simulation.model import Replay
from unstall.simulation.processors import POOL_THREADS
from unstall.simulation.ranges import seconds_range
from unstall.simulation.scenario import Scenario, Setup
from unstall.timeline.codes import WorkKind
from unstall.timeline.intervals import union

_FIELD_OF = {name: field for field, name in SETTING_OF.items()}


@dataclass(frozen=True)
class Change:
    settings: list[Setting] = field(default_factory=list)
    cores: float | None = None
    device_speed: float = 1.0
    free_loading: bool = False


@dataclass(frozen=True)
class Forecast:
    loop_s: float
    replay_error: float | None
    declined: Message | None = None
    gain: Gain | None = None
    loading_share: float | None = None
    predicted_loading_share: float | None = None
    notes: Sequence[Message] = ()


class _Declined(Exception):
    def __init__(self, reason: Message) -> None:
        self.reason = reason


def forecast(replays: list[Replay], change: Change) -> Forecast:
    _check_names(replays, change)
    slowest = max(replays, key=lambda replay: replay.own_s)
    loop_s, error = slowest.rank.loop_s, max((replay.error for replay in replays), key=abs)
    for setting in change.settings:
        if setting.name not in _FIELD_OF:
            return Forecast(loop_s, error, message("declined.not_modelled", setting=setting))
    if reason := next(filter(None, map(why_unreliable, replays)), None):
        return Forecast(loop_s, error, reason)
    notes: list[Message] = []
    try:
        scenarios = {replay: _scenario_of(replay, change, notes) for replay in replays}
    except _Declined as declined:
        return Forecast(loop_s, error, declined.reason)
    # Ranks go at the pace of the slowest, and what even that one waited in collectives stays.
    ranges = [seconds_range(replay, scenario) for replay, scenario in scenarios.items()]
    likely, best, worst = (max(seconds) + loop_s - slowest.own_s for seconds in zip(*ranges, strict=True))
    before = max(sum(costs.loader.lost_s for costs in replay.costs) for replay in replays)
    after = max(sum(replay.play(scenario).lost) / (1 + replay.error) for replay, scenario in scenarios.items())
    gain = Gain(loop_s / likely, loop_s / worst, loop_s / best)
    return Forecast(loop_s, error, None, gain, before / loop_s, after / likely, notes)


def forecast_of_trace(ranks: Sequence[Rank], change: Change) -> Forecast:
    """Ranks go at the pace of the slowest, so the job saves what the rank that saves least does."""
    loop_s = max(rank.loop_s for rank in ranks)
    adds_workers = all(each.name == "num_workers" and each.value and not each.loader for each in change.settings)
    if change.cores or not adds_workers or not all(rank.timeline.devices for rank in ranks):
        return Forecast(loop_s, None, message("declined.trace"))
    left = (0.0, 0.0, 0.0) if change.free_loading else thresholds.LEFT_WITH_WORKERS if change.settings else (1, 1, 1)
    savings, notes = [], [message("whatif.trace"), *[message("trace.check_dataset")] * bool(change.settings)]
    for rank in ranks:
        assert rank.timeline.traced is not None
        replay, calls = LaunchReplay(rank), rank.timeline.traced.next_calls
        if change.settings and not change.free_loading and not len(calls := calls[~calls.has_workers]):
            return Forecast(loop_s, None, message("declined.trace"))
        if change.free_loading and not len(calls):
            return Forecast(loop_s, None, message("declined.no_loader"))
        device = np.where(replay.device.work.kind == WorkKind.COMPUTE, 1 / change.device_speed, 1)
        savings.append([replay.saving(Edit([(union(calls), 1 - share)], device=device)) for share in left])
    return Forecast(loop_s, None, None, replayed_gain(loop_s, *np.min(savings, axis=0).tolist()), notes=notes)


def _scenario_of(replay: Replay, change: Change, notes: list[Message]) -> Scenario:
    """Adds to `notes` what the user should know about it."""
    if (change.settings or change.free_loading) and not replay.costs:
        raise _Declined(message("declined.no_loader"))
    setups = [_setup_of(replay, costs, change.settings, notes) for costs in replay.costs]
    if change.free_loading:
        setups = [dataclasses.replace(setup.free(), start=0) for setup in setups]
    cores, host = replay.recorded.cores, replay.processors.host
    if change.cores:
        is_pinned = cores.for_workers < cores.count
        for_workers = min(change.cores, cores.for_workers) if is_pinned else change.cores
        cores = dataclasses.replace(cores, count=change.cores, for_workers=for_workers)
        notes += [message("whatif.pinned", cores=for_workers)] * is_pinned
        notes += [message("whatif.model_threads")] * (replay.host.threads > POOL_THREADS)
    if change.device_speed != 1 and replay.rank.device != "cpu":
        notes.append(message("whatif.host_pace"))
    if host.foreign_cores >= thresholds.NOTICEABLE_FOREIGN_CORES:
        notes.append(message("whatif.neighbours", cores=host.foreign_cores))
    if host.stolen_share >= thresholds.NOTICEABLE_STEAL:
        notes.append(message("whatif.stolen", share=host.stolen_share))
    return Scenario(tuple(setups), cores, change.device_speed)


def _setup_of(replay: Replay, costs: Costs, settings: list[Setting], notes: list[Message]) -> Setup:
    rank, loader, now = replay.rank, costs.loader, costs.recorded
    values = settings_for(settings, loader.name) if loader.settings.is_dataloader else {}
    if not values.get("num_workers", now.workers) and any(needs_workers(*each) for each in values.items()):
        notes.append(message("whatif.no_workers", name=loader.name))
        return now
    trains_alone = _trains_alone(replay, costs)
    for obstacle in obstacles_to(loader.settings, values, ranks=rank.world_size, trains_alone=trains_alone):
        why = message("whatif.unsafe", name=loader.name, obstacle=obstacle, value=values[obstacle.setting])
        others = [each for each in replay.costs if settings_for(settings, each.loader.name)]
        if costs is max(others, key=lambda each: each.loader.lost_s):
            raise _Declined(message("declined.unsafe", why=why, obstacle=obstacle))
        notes.append(message("whatif.unchanged", why=why))
        return now
    setup: Setup = dataclasses.replace(now, **{_FIELD_OF[name]: value for name, value in values.items()})  # type: ignore[arg-type]
    if setup.keeps_workers and costs.is_rebuilt:
        notes.append(message("whatif.rebuilt", name=loader.name))
        setup = dataclasses.replace(setup, keeps_workers=False)
    notes += [*_assumptions(costs, setup), *side_effects(costs, setup)]
    if obstacle_to(rank, loader, **values):  # what the recording shows, a job that is starting does not
        notes.append(message("whatif.needs_force", name=loader.name))
    return setup


def _assumptions(costs: Costs, setup: Setup) -> Iterator[Message]:
    loader, now = costs.loader, costs.recorded
    if loader.settings.iterable and setup.keeps_workers and not now.keeps_workers:
        yield message("whatif.head_may_recur", name=loader.name)
    if setup.workers > now.workers and waits_for_storage(loader) and costs.lanes != math.inf:
        yield message("whatif.store_untested" if costs.lanes is None else "whatif.store_saturated")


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
