"""Words a fix in the terms of the framework that made the loader."""

from __future__ import annotations

import dataclasses
import re

from unstall.analysis.trainer import Trainer
from unstall.diagnosis.finding import Claim

_TRAINER_ARGUMENT = re.compile(r"\b(num_workers|prefetch_factor|persistent_workers|pin_memory)=")


def reworded(claim: Claim, trainer: Trainer) -> Claim:
    loader = next((loader for loader in trainer.loaders if loader.name == claim.loader), None)
    if loader is None or not any(line.file.endswith("transformers/trainer.py") for line in loader.created_at):
        return claim
    text = _TRAINER_ARGUMENT.sub(r"dataloader_\1=", claim.fix.text)
    return dataclasses.replace(claim, fix=dataclasses.replace(claim.fix, text=text))
