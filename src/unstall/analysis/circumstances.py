"""What a rank ran with, as flat names and values, so that two ranks or two runs can be set side by side."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from unstall.analysis.job import Job
from unstall.analysis.loaders import SETTINGS
from unstall.analysis.trainer import Trainer
from unstall.store import notes
from unstall.timeline import facts

_LOADER_SETTINGS = (*SETTINGS, "start_method")


@dataclass(frozen=True)
class Difference:
    name: str
    before: str | None
    after: str | None


def circumstances(job: Job, trainer: Trainer) -> dict[str, str]:
    process, affinity, monitor = trainer.log.process, trainer.log.last(notes.Affinity), job.monitor_of(trainer)
    machine = monitor.last(facts.Machine) if monitor else None
    found = {
        "command": shlex.join(job.launch.command) if job.launch else None,
        "ranks": trainer.world_size,
        "device": trainer.device,
        "python": process.python,
        "torch": process.torch,
        "cores allowed": len(affinity.cores) if affinity else None,
        "CPU quota": machine.quota if machine else None,
    }
    if environment := trainer.log.last(facts.Environment):
        found.update(environment.variables, launcher=environment.launcher)
        found["torch threads"] = environment.torch_threads
    names = [loader.name for loader in trainer.tallies]
    for place, loader in enumerate(trainer.tallies):
        name = loader.name + (f" {names[: place + 1].count(loader.name)}" if names.count(loader.name) > 1 else "")
        found.update({f"{name}: {setting}": getattr(loader.settings, setting) for setting in _LOADER_SETTINGS})
    return {name: str(value) for name, value in found.items() if value is not None}


def differences(before: dict[str, str], after: dict[str, str]) -> list[Difference]:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [Difference(name, before.get(name), after.get(name)) for name in names]
