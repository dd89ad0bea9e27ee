"""Tells whether two batches hold the same data, without keeping either."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# Workers run one thread, which adds floats up in another order.
_FLOAT_TOLERANCE = 1e-4
_WEIGHTS = 65521
_MAX_DEPTH = 8
_MOST_FIELDS = 7


@dataclass(frozen=True)
class Leaf:
    form: str
    digest: bytes
    projection: float | None = None
    """Of floats, on fixed random weights: rounding barely moves it, and any other change does."""
    norm: float = 0.0

    def matches(self, other: Leaf | None) -> bool:
        if other is None or self.form != other.form:
            return False
        if self.digest == other.digest:
            return True
        if self.projection is None or other.projection is None:
            return False
        return abs(self.projection - other.projection) <= _FLOAT_TOLERANCE * self.norm


Fingerprint = dict[str, Leaf]


def fingerprint(batch: object) -> Fingerprint:
    return {path: _leaf(value) for path, value in _leaves(batch, "batch")}


def digest(sample: object) -> str:
    leaves = [(path, leaf.form, leaf.digest) for path, leaf in fingerprint(sample).items()]
    return hashlib.sha256(repr(leaves).encode()).hexdigest()


def differing_parts(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> set[str]:
    return {
        path
        for one, other in zip(first, second, strict=False)
        for path in one.keys() | other.keys()
        if path not in one or not one[path].matches(other.get(path))
    }


def size_in_bytes(value: object) -> int:
    return sum(_leaf_bytes(leaf) for _, leaf in _leaves(value, ""))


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


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    parts = _parts(value) if depth < _MAX_DEPTH else None
    if parts is None:
        yield path, value
        return
    for name, part in parts:
        yield from _leaves(part, f"{path}[{name!r}]", depth + 1)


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


def _leaf(value: Any) -> Leaf:
    array = _as_array(value)
    if array is None or array.dtype.hasobject:
        content = repr(value if array is None else array.tolist()).encode(errors="replace")
        return Leaf("value", hashlib.sha256(content).digest())
    form = f"{getattr(value, 'dtype', array.dtype)}{array.shape}"
    exact = hashlib.sha256(array.tobytes()).digest()
    if array.dtype.kind != "f":
        return Leaf(form, exact)
    values = np.nan_to_num(array.reshape(-1).astype(np.float64), nan=0, posinf=0, neginf=0)
    # einsum, since a BLAS call would leave threads spinning into the next measurement.
    projection = np.einsum("i,i", values, np.resize(_weights(), values.shape))
    return Leaf(form, exact, float(projection), math.sqrt(np.einsum("i,i", values, values)))


def _as_array(value: Any) -> np.ndarray[Any, Any] | None:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value) if hasattr(value, "__array_interface__") else None
    tensor = value.detach().cpu()
    if tensor.is_nested:
        tensor = torch.cat([row.reshape(-1) for row in tensor.unbind()])
    tensor = tensor.to_dense()
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy(force=True)


def _leaf_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if hasattr(value, "__array_interface__"):
        return np.asarray(value).nbytes
    return sys.getsizeof(value) + (sum(map(sys.getsizeof, value)) if isinstance(value, list | tuple) else 0)


@functools.cache
def _weights() -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).standard_normal(_WEIGHTS)
