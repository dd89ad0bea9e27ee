"""What a change of loader settings does besides changing speed."""

from __future__ import annotations

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.finding import Fix
from unstall.obstacles import Obstacle, obstacles_to
from unstall.settings import Setting
from unstall.simulation.costs import Costs
from unstall.simulation.scenario import Setup
from unstall.timeline.arrays import mean
from unstall.wording import size

SETTING_OF = {
    "workers": "num_workers",
    "prefetch": "prefetch_factor",
    "keeps_workers": "persistent_workers",
    "in_order": "in_order",
}
_BYTES_WORTH_SAYING = 1e6


def changed_settings(costs: Costs, setup: Setup) -> list[Setting]:
    fields = SETTING_OF if setup.workers else {"workers": SETTING_OF["workers"]}
    return [
        Setting(name, getattr(setup, field))
        for field, name in fields.items()
        if getattr(setup, field) != getattr(costs.recorded, field)
    ]


def obstacle_to(rank: Rank, loader: Loader, **values: int | bool) -> Obstacle | None:
    """As `--set` would decide, so that what is advised can be applied."""
    if not loader.settings.is_dataloader:
        return None
    trains = None if rank.trains_on(loader) else False
    return next(iter(obstacles_to(loader.settings, values, ranks=rank.world_size, trains_alone=trains)), None)


def obstacle_to_setup(rank: Rank, costs: Costs, setup: Setup) -> Obstacle | None:
    return obstacle_to(rank, costs.loader, **{each.name: each.value for each in changed_settings(costs, setup)})


def edit_first(obstacle: Obstacle) -> Fix:
    """In place of a setting that would change the data."""
    return Fix(f"{why_not(obstacle)} {obstacle.edit}. Then record again.", obstacle=obstacle)


def why_not(obstacle: Obstacle) -> str:
    what = "Fetching across epochs" if obstacle.setting == "across_epochs" else f"Changing {obstacle.setting}"
    return f"{what} is not safe as it is: {obstacle.reason}."


def side_effects(costs: Costs, setup: Setup) -> list[str]:
    now, settings, effects = costs.recorded, costs.loader.settings, []
    if setup.workers != now.workers and not settings.iterable:
        effects.append("The samples and their order stay, but random augmentation draws other numbers.")
    if setup.workers != now.workers and settings.iterable:
        effects.append("The samples of an iterable dataset come in another order.")
    if setup.keeps_workers and not now.keeps_workers and setup.workers:
        effects.append("Workers are seeded only once, so random augmentation draws other numbers.")
    if effects and settings.is_inspected is None:
        effects.append("This run does not show whether the dataset allows that: `unstall run --set` checks it.")
    if now.in_order and not setup.in_order and setup.workers:
        effects.append("Batches come in the order in which they finish, so two runs no longer match.")
    queued = (setup.workers * setup.prefetch - now.workers * now.prefetch) * batch_bytes(costs)
    costs_in_memory = [f"up to {size(queued)} of batches in /dev/shm"] * (queued >= _BYTES_WORTH_SAYING)
    costs_in_memory += ["what each worker copies"] * (setup.workers > now.workers)
    if costs_in_memory:
        effects.append(f"Memory grows by {', and by '.join(costs_in_memory)}.")
    return effects


def batch_bytes(costs: Costs) -> float:
    return mean(costs.loader.fetched.nbytes.astype(float)) or 0.0
