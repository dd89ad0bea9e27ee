"""What a rank ran with, as flat names and values, so that two ranks or two runs can be set side by side."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import SETTINGS
from unstall.analysis.rank import RankOverview

_LOADER_SETTINGS = (*SETTINGS, "start_method")


@dataclass(frozen=True)
class Difference:
    name: str
    before: str | None
    after: str | None


def configuration_of(job: Job, rank: RankOverview) -> dict[str, str]:
    process, machine = rank.process, rank.launcher.machine if rank.launcher else None
    found = {
        "command": shlex.join(job.launch.command) if job.launch else None,
        "ranks": rank.world_size,
        "device": rank.device,
        "python": process.python,
        "torch": process.torch,
        "cores allowed": len(process.affinity) or None,
        "CPU quota": machine.quota if machine else None,
    }
    if environment := process.environment:
        found.update(environment.variables, launcher=environment.launcher)
        found["torch threads"] = environment.torch_threads
    names = [loader.name for loader in rank.loader_stats]
    for place, loader in enumerate(rank.loader_stats):
        name = loader.name + (f" {names[: place + 1].count(loader.name)}" if names.count(loader.name) > 1 else "")
        found.update({f"{name}: {setting}": getattr(loader.settings, setting) for setting in _LOADER_SETTINGS})
    return {name: str(value) for name, value in found.items() if value is not None}


def differences(before: dict[str, str], after: dict[str, str]) -> list[Difference]:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [Difference(name, before.get(name), after.get(name)) for name in names]
