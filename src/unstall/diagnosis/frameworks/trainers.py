"""Fixes in the terms of Hugging Face Trainer, Accelerate and Lightning."""

from __future__ import annotations

import re
from pathlib import PurePath

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis.causes.loop import RARER
from unstall.diagnosis.finding import Claim
from unstall.diagnosis.frameworks.rewording import NEEDS_MORE_HANDS, and_also, with_fix

_TRAINER_ARGUMENT = re.compile(r"\b(num_workers|prefetch_factor|persistent_workers|pin_memory|in_order)\b")
_LIGHTNING_SAVES = f"Save {RARER} times less often (ModelCheckpoint's every_n_train_steps), or AsyncCheckpointIO."
_SAVE_LESS_OFTEN = {
    "lightning": _LIGHTNING_SAVES,
    "pytorch_lightning": _LIGHTNING_SAVES,
    "transformers": f"Save {RARER} times less often: Trainer takes that from TrainingArguments(save_steps=...).",
}


def for_training_frameworks(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    claim = _for_lightning(_for_accelerate(claim, loader, rank), loader)
    return _for_trainer(claim, loader) if _is_made_by_trainer(loader) else claim


def for_saving(claim: Claim) -> Claim:
    packages = {
        part
        for hot in claim.profile.hottest()[:1]
        for line in hot.stack
        if not line.is_users
        for part in PurePath(line.file).parts
    }
    text = next((text for package, text in _SAVE_LESS_OFTEN.items() if package in packages), None)
    return with_fix(claim, text) if text else claim


def _is_about_rebuilding(claim: Claim, loader: Loader) -> bool:
    return claim.cause == "worker_startup" and loader.settings.is_rebuilt


def _is_made_by_trainer(loader: Loader) -> bool:
    """A subclass that makes its own DataLoader does not read Trainer's arguments."""
    makers = (PurePath(line.file).parts[-2:] for line in loader.created_at if line.function != "__init__")
    return next(makers, None) == ("transformers", "trainer.py")


def _for_trainer(claim: Claim, loader: Loader) -> Claim:
    if _is_about_rebuilding(claim, loader):
        return with_fix(claim, "TrainingArguments(dataloader_persistent_workers=True), which also keeps the loader.")
    if claim.cause == "row_overhead":
        return with_fix(claim, "Give the dataset a __getitems__(indices) that reads a whole batch at once.")
    text = _TRAINER_ARGUMENT.sub(r"dataloader_\1", claim.fix.text).replace("collate_fn", "data_collator")
    return with_fix(claim, re.sub(r"^(dataloader_\w+=\w+(, dataloader_\w+=\w+)*)", r"TrainingArguments(\1)", text))


def _for_lightning(claim: Claim, loader: Loader) -> Claim:
    packages = {part for line in loader.created_at if not line.is_users for part in PurePath(line.file).parts}
    if not _is_about_rebuilding(claim, loader) or packages.isdisjoint(("lightning", "pytorch_lightning")):
        return claim
    return with_fix(claim, "Trainer(reload_dataloaders_every_n_epochs=0), and persistent_workers=True in the loader.")


def _for_accelerate(claim: Claim, loader: Loader, rank: Rank) -> Claim:
    dealing, ranks = loader.settings.accelerate, rank.world_size
    if dealing is None or ranks == 1 or claim.cause not in NEEDS_MORE_HANDS:
        return claim
    if dealing == "shard":
        evidence = f"Accelerate has each rank read all the samples, and keep one in {ranks}."
        return and_also(claim, "Or split the data by rank yourself, and leave this loader out of prepare().", evidence)
    setting = (
        'accelerator_config={"dispatch_batches": False}'
        if _is_made_by_trainer(loader)
        else "DataLoaderConfiguration(dispatch_batches=False)"
    )
    evidence = f"Rank 0 alone loads for all {ranks} ranks, as Accelerate has it do for an iterable dataset."
    return and_also(claim, f"Or let each rank load its own shards: {setting}", evidence)
