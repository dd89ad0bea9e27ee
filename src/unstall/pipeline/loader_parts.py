"""What Prefetch needs to know about the samplers and datasets inside a loader."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

_ITEMS_COMPARED = 16


def position_keeper(iterable: Any) -> Any:
    """The object that may go on, in a later pass, from where fetching left it."""
    if isinstance(iterable, DataLoader):
        return None if iterable.num_workers else iterable.dataset
    return iterable


def hides_its_epoch(loader: object) -> bool:
    """Whether a call to `set_epoch` might leave no sign, as when it only reseeds a generator."""
    return any(
        hasattr(type(part), "set_epoch") and not isinstance(getattr(part, "epoch", None), int)
        for part in _parts(loader)
    )


def _parts(loader: object) -> list[Any]:
    """The loader, its samplers, and its datasets with their transforms."""
    parts = [loader]
    for part in parts:
        for name in ("batch_sampler", "sampler", "dataset", "transform", "collate_fn"):
            inner = getattr(part, "__dict__", {}).get(name)
            if inner is not None and not any(inner is known for known in parts):
                parts.append(inner)
    return parts


def torch_generators(loader: object) -> list[torch.Generator]:
    """Those that the loop may use too. One is often shared with the loader for validation."""
    given = [getattr(part, "__dict__", {}).get("generator") for part in _parts(loader)]
    return [*{torch.default_generator, *(one for one in given if isinstance(one, torch.Generator))}]


def settings(loader: object) -> dict[tuple[int, str], Any]:
    """What the loop might change between epochs."""
    return {
        (id(part), name): _summary(value)
        for part in _parts(loader)
        for name, value in getattr(part, "__dict__", {}).copy().items()
        if name not in ("_iterator", "_IterableDataset_len_called")
    }


def _summary(value: Any) -> object:
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, list):  # A shuffle in place moves nearly every item, so a few will show it.
        return len(value), *map(id, value[:: len(value) // _ITEMS_COMPARED + 1])
    if isinstance(value, np.ndarray):
        return id(value), np.asarray(value).flat[:: value.size // _ITEMS_COMPARED + 1].tobytes()
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return id(value), value._version
    return id(value)
