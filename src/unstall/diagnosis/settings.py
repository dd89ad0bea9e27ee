"""A loader's settings as a fix: which they are, whether they are safe, and what else they change."""

from __future__ import annotations

import dataclasses

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Fix
from unstall.messages import Message, message
from unstall.obstacles import Obstacle, obstacles_to
from unstall.settings import Setting
from unstall.simulation.costs import Costs
from unstall.simulation.scenario import Setup
from unstall.timeline.arrays import mean

SETTING_OF = {
    "workers": "num_workers",
    "prefetch": "prefetch_factor",
    "keeps_workers": "persistent_workers",
    "in_order": "in_order",
}


def changed_settings(costs: Costs, setup: Setup) -> list[Setting]:
    fields = SETTING_OF if setup.workers else {"workers": SETTING_OF["workers"]}
    return [
        Setting(name, getattr(setup, field))
        for field, name in fields.items()
        if getattr(setup, field) != getattr(costs.recorded, field)
    ]


def for_loader(rank: Rank, loader: Loader, settings: list[Setting]) -> list[Setting]:
    """So that they leave the rank's other loaders alone."""
    return [dataclasses.replace(each, loader=loader.name) for each in settings] if len(rank.loaders) > 1 else settings


def obstacle_to(rank: Rank, loader: Loader, **values: int | bool) -> Obstacle | None:
    """As `--set` would decide, so that what is advised can be applied."""
    if not loader.settings.is_dataloader:
        return None
    trains = None if rank.trains_on(loader) else False
    return next(iter(obstacles_to(loader.settings, values, ranks=rank.world_size, trains_alone=trains)), None)


def edit_first(obstacle: Obstacle) -> Fix:
    """In place of a setting that would change the data."""
    return Fix(message("fix.edit_first", why=why_not(obstacle), obstacle=obstacle), obstacle=obstacle)


def why_not(obstacle: Obstacle) -> Message:
    return message(
        "unsafe.across_epochs" if obstacle.setting == "across_epochs" else "unsafe.setting", obstacle=obstacle
    )


def side_effects(costs: Costs, setup: Setup) -> list[Message]:
    now, settings, effects = costs.recorded, costs.loader.settings, []
    begins_to_persist = setup.keeps_workers and not now.keeps_workers and setup.workers
    if setup.workers != now.workers and (settings.iterable or not begins_to_persist):
        effects.append(message("effect.other_order" if settings.iterable else "effect.other_draws"))
    if begins_to_persist:
        effects.append(message("effect.seeded_once"))
    if effects and settings.is_inspected is None:
        effects.append(message("effect.uninspected"))
    if now.in_order and not setup.in_order and setup.workers:
        effects.append(message("effect.out_of_order"))
    queued = (setup.workers * setup.prefetch - now.workers * now.prefetch) * batch_bytes(costs)
    memory = [message("effect.queued_batches", nbytes=queued)] * (queued >= thresholds.NOTICEABLE_BYTES)
    memory += [message("effect.workers_copies")] * (setup.workers > now.workers)
    if memory:
        effects.append(message("effect.memory", parts=memory))
    return effects


def batch_bytes(costs: Costs) -> float:
    return mean(costs.loader.fetched.nbytes.astype(float)) or 0.0
