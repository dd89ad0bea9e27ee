"""Fixes for Hugging Face Trainer, Accelerate and Lightning."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import PurePath

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.attribution import Attribution
from unstall.diagnosis.causes.fetching import TOO_SLOW_TO_FETCH
from unstall.messages import message
from unstall.timeline.stacks import Line, packages_of

_LIGHTNING = {"lightning", "pytorch_lightning"}
# By a part of their files' paths. One that is built on another comes before it.
_FRAMEWORKS = {
    "lightning": ("/lightning/pytorch/", "/pytorch_lightning/"),
    "fabric": ("/lightning/fabric/", "/lightning_fabric/"),
    "transformers": ("/transformers/trainer.py",),
    "accelerate": ("/accelerate/",),
}


def framework_in(lines: Iterable[Line]) -> list[str]:
    """The one that runs the loop in these lines, if any does."""
    paths = {PurePath(line.file).as_posix() for line in lines if not line.is_users}
    found = (name for name, parts in _FRAMEWORKS.items() if any(part in path for part in parts for path in paths))
    return list(found)[:1]


def for_training_frameworks(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    found = _for_accelerate(found, loader, rank)
    is_about_rebuilding = found.cause == "worker_startup" and loader.settings.is_rebuilt
    if is_made_by_trainer(loader):
        if is_about_rebuilding:
            return found.advising(message("transformers.keep_loader"))
        if found.cause == "row_overhead":
            return found.advising(message("transformers.index_batches"))
        return found.advising(found.fix.advice, frameworks=[*found.fix.frameworks, "transformers"])
    if is_about_rebuilding and _LIGHTNING & packages_of(loader.created_at):
        return found.advising(message("lightning.keep_loader"))
    return found


def for_saving(found: Attribution) -> Attribution:
    packages = packages_of(line for hot in found.profile.hottest()[:1] for line in hot.stack)
    if _LIGHTNING & packages:
        return found.advising(message("lightning.save_less"))
    return found.advising(message("transformers.save_less")) if "transformers" in packages else found


def is_made_by_trainer(loader: Loader) -> bool:
    """A subclass that makes its own DataLoader does not read Trainer's arguments."""
    callers = (PurePath(line.file).parts[-2:] for line in loader.created_at if line.function != "__init__")
    return next(callers, None) == ("transformers", "trainer.py")


def _for_accelerate(found: Attribution, loader: Loader, rank: Rank) -> Attribution:
    mode, ranks = loader.settings.accelerate, rank.world_size
    if mode is None or ranks == 1 or found.cause not in TOO_SLOW_TO_FETCH:
        return found
    if mode == "shard":
        advice, evidence = message("accelerate.split_by_hand"), message("accelerate.all_read", ranks=ranks)
    else:
        advice, evidence = message("accelerate.no_dispatch"), message("accelerate.one_reads", ranks=ranks)
    return found.advising(message("fix.also", first=found.fix.advice, second=advice), evidence)
