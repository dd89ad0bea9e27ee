"""A batch of any shape taken apart: its leaves, its size and its number of samples."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 8
_MOST_FIELDS = 7


def size_in_bytes(value: object) -> int:
    return sum(_leaf_bytes(leaf) for _, leaf in leaves(value, ""))


def count_samples(batch: object) -> int:
    """A guess for batches whose indices we do not know: the length of the first field that has one."""
    return _rows(batch, _MAX_DEPTH) or 1


def _rows(value: Any, depth: int) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return 0 if not value.ndim else value.size(0) if isinstance(value, torch.Tensor) else len(value)
    if isinstance(value, list | tuple) and (len(value) > _MOST_FIELDS or not depth):
        return len(value)
    parts = [part for _, part in (_parts(value) or ())[:_MOST_FIELDS]] if depth else []
    rows = [count for part in parts if (count := _rows(part, depth - 1))]
    if not isinstance(value, list | tuple):
        return rows[0] if rows else 0
    # Fields are as long as each other, unlike samples. Collation gives both in a list.
    are_samples = len(set(rows)) != 1 or (len(parts) > 1 and all(isinstance(part, Mapping) for part in parts))
    return rows[0] if rows and (isinstance(value, tuple) or not are_samples) else len(value)


def leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts = _parts(value) if depth < _MAX_DEPTH else None
    if parts is None:
        yield path, value
        return
    for name, part in parts:
        yield from leaves(part, f"{path}[{name!r}]", depth + 1)


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, torch.Tensor) or hasattr(value, "__array_interface__"):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return None if all(type(item) in (int, float, str, bool) for item in value) else list(enumerate(value))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if hasattr(value, "__dict__") else None


def _leaf_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if hasattr(value, "__array_interface__"):
        return np.asarray(value).nbytes
    return sys.getsizeof(value) + (sum(map(sys.getsizeof, value)) if isinstance(value, list | tuple) else 0)
