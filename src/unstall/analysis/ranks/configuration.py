"""What a rank ran with, as flat names and values, so that two ranks or two runs can be set side by side."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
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
    loaders = loader_settings(rank).items()
    settings = {f"{loader}: {name}": value for loader, own in loaders for name, value in own.items()}
    return process_configuration(job, rank) | settings


def process_configuration(job: Job, rank: RankOverview) -> dict[str, str]:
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
    return _as_text(found)


def loader_settings(rank: RankOverview) -> dict[str, dict[str, str]]:
    """By a name that a loader keeps where another of its class is missing: those trained on are numbered first."""
    found, seen = {}, Counter[str]()
    for loader in sorted(rank.loader_stats, key=lambda loader: not loader.is_trained_on):
        seen[loader.name] += 1
        name = loader.name + (f" {seen[loader.name]}" if seen[loader.name] > 1 else "")
        found[name] = _as_text({setting: getattr(loader.settings, setting) for setting in _LOADER_SETTINGS})
    return found


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items() if value is not None}


def differences(before: dict[str, str], after: dict[str, str]) -> list[Difference]:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [Difference(name, before.get(name), after.get(name)) for name in names]
