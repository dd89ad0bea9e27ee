"""What every measurement does with a user's loader. It imports neither torch nor numpy."""

from __future__ import annotations

import random
from typing import Any

from unstall.capture.hooking.imports import ImportWatcher


def loader_name(batches: object) -> str:
    return type(getattr(batches, "dataset", batches)).__name__


def stop_iterator(loader: Any, iterator: Any) -> None:
    """Ends the iterator's workers, persistent ones too, and leaves the loader ready for a fresh start."""
    if hasattr(iterator, "_shutdown_workers") and hasattr(iterator, "_workers_status"):
        iterator._shutdown_workers()
    if getattr(loader, "_iterator", None) is iterator:
        loader._iterator = None


def length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


def seed_generators(seed: int) -> None:
    """numpy and torch are seeded once they are imported, since scripts set their thread counts before that."""
    random.seed(seed)
    imports = ImportWatcher()
    imports.when_imported("numpy.random", lambda module: module.seed(seed))
    imports.when_imported("torch", lambda torch: torch.manual_seed(seed))


def seed_loader(loader: Any, seed: int) -> None:
    """Its own generator and its samplers', which the global seeds do not reach."""
    parts: list[Any] = [loader, loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)]
    for part in parts:
        if hasattr(getattr(part, "generator", None), "manual_seed"):
            part.generator.manual_seed(seed)
        elif type(getattr(part, "__dict__", {}).get("seed")) is int:
            part.seed = seed
