"""What a change of loader settings does besides changing speed."""

from __future__ import annotations

from unstall.analysis.arrays import mean
from unstall.diagnosis.replay.costs import Costs
from unstall.diagnosis.replay.scenario import Setup
from unstall.settings import Setting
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


def side_effects(costs: Costs, setup: Setup) -> list[str]:
    now, settings, effects = costs.recorded, costs.loader.settings, []
    if setup.workers != now.workers and not settings.iterable:
        effects.append("The order stays, but random augmentation draws other numbers: each worker has its own stream.")
    if setup.workers != now.workers and settings.iterable:
        effects.append(
            "Batches of an iterable dataset come in another order, and each worker needs a shard of its own."
        )
    if setup.keeps_workers and not now.keeps_workers and setup.workers:
        unreached = "set_epoch() no longer reaches" if settings.dataset_has_set_epoch else "Later changes do not reach"
        effects.append(f"{unreached} the workers' copies of the dataset, and workers are seeded only once.")
    if now.in_order and not setup.in_order and setup.workers:
        effects.append("Batches come in the order in which they finish, so two runs no longer match.")
    queued = (setup.workers * setup.prefetch - now.workers * now.prefetch) * batch_bytes(costs)
    costs_in_memory = [f"up to {size(queued)} of batches in /dev/shm"] * (queued >= _BYTES_WORTH_SAYING)
    costs_in_memory += ["what each worker copies"] * (setup.workers > now.workers)
    if costs_in_memory:
        effects.append(f"Memory grows by {', and by '.join(costs_in_memory)}.")
    return effects


def batch_bytes(costs: Costs) -> float:
    return mean(costs.loader.made.nbytes.astype(float)) or 0.0
