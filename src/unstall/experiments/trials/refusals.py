"""Settings that a job did not take, and those that it took only under `--force`."""

from __future__ import annotations

from collections.abc import Iterator

from unstall.analysis.job import Job
from unstall.diagnosis.caveats import unapplied_settings
from unstall.experiments.trials.change import Change
from unstall.messages import message
from unstall.obstacles import Obstacle, obstacles_to
from unstall.results.wording import say
from unstall.settings import needs_workers, settings_for


def obstacles_in(job: Job, change: Change) -> Iterator[Obstacle]:
    """`job` is a run in which the settings were not applied."""
    for rank in job.detailed[:1]:
        for loader in rank.loader_stats:
            if loader.settings.is_dataloader:
                values, trains = settings_for(change.settings, loader.name), None if loader.is_trained_on else False
                yield from obstacles_to(loader.settings, values, ranks=rank.world_size, trains_alone=trains)


def why_unapplied(change: Change, baseline: Change, job: Job) -> str | None:
    """None unless the run was no different from one of `baseline`."""
    settings = [each for each in change.settings if each not in baseline.settings]
    is_otherwise_alike = (change.variables, change.arguments) == (baseline.variables, baseline.arguments)
    if is_otherwise_alike and set(settings) <= set(unapplied_settings(job)):
        return " ".join(dict.fromkeys(about_unapplied(change, job)))
    return None


def about_unapplied(change: Change, job: Job) -> Iterator[str]:
    names = sorted({loader.name for rank in job.ranks for loader in rank.loader_stats})
    obstacles = {each.setting: each for each in obstacles_in(job, change)}
    for setting in unapplied_settings(job):
        if not setting.is_for_loaders:
            yield say(message("note.unswitched", setting=setting, name=setting.name))
        elif obstacle := obstacles.get(setting.name):
            yield f"{setting} was not applied: {obstacle.reason} (see --force). {obstacle.edit}."
        elif any(map(setting.is_for, names)) and needs_workers(setting.name, setting.value):
            yield f"{setting} was not applied: it needs workers."
        else:
            yield say(message("note.unapplied", setting=setting, loaders=names or message("note.none")))
