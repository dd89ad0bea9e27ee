"""A batch of any shape taken apart: its leaves, its size and its number of samples."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from unstall.capture.hooking.inspection import leaves

_MAX_DEPTH = 8
_MOST_FIELDS = 7


def size_in_bytes(value: object) -> int:
    return sum(_leaf_bytes(leaf) for _, leaf in leaves(value, parts_of, _MAX_DEPTH))


def count_samples(batch: object) -> int:
    """A guess for batches whose indices we do not know: the length of the first field that has one."""
    return _rows(batch, _MAX_DEPTH) or 1


def _rows(value: Any, depth: int) -> int:
    if isinstance(value, torch.Tensor | np.ndarray):
        return 0 if not value.ndim else value.size(0) if isinstance(value, torch.Tensor) else len(value)
    if isinstance(value, list | tuple) and (len(value) > _MOST_FIELDS or not depth):
        return len(value)
    parts = [part for _, part in (parts_of(value) or ())[:_MOST_FIELDS]] if depth else []
    rows = [count for part in parts if (count := _rows(part, depth - 1))]
    if not isinstance(value, list | tuple):
        return rows[0] if rows else 0
    # Fields are as long as each other, unlike samples. Collation gives both in a list.
    are_samples = len(set(rows)) != 1 or (len(parts) > 1 and all(isinstance(part, Mapping) for part in parts))
    return rows[0] if rows and (isinstance(value, tuple) or not are_samples) else len(value)


def named_leaves(batch: object) -> Iterator[tuple[str, Any]]:
    """Each is named as code would reach it, as in `batch['image'][0]`."""
    for path, leaf in leaves(batch, parts_of, _MAX_DEPTH):
        yield "batch" + "".join(f"[{key!r}]" for key in path), leaf


def parts_of(value: Any) -> list[tuple[Any, Any]] | None:
    """All of them, as the container itself gives them. The recorder reads only a few, and runs none of its code."""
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
