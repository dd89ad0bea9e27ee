"""Tells whether two batches hold the same data, without keeping either."""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unstall.experiments.harness.batches import named_leaves

# Workers run one thread, which adds floats up in another order.
_FLOAT_TOLERANCE = 1e-4
_WEIGHTS = 65521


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
    return {path: _leaf(value) for path, value in named_leaves(batch)}


def digest(sample: object) -> str:
    parts = [(path, leaf.form, leaf.digest) for path, leaf in fingerprint(sample).items()]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def summed_up(sample: object) -> tuple[int, float, float]:
    """A checksum of all but its floats, their projection, and their norm. Padding changes none of them."""
    leaves = {path: np.asarray(leaf) if _holds_numbers(leaf) else leaf for path, leaf in named_leaves(sample)}
    mask = next((_as_array(leaf) for path, leaf in leaves.items() if path.endswith("'attention_mask']")), None)
    checksum, projection, squares = 0, 0.0, 0.0
    for place, value in enumerate(leaves.values()):
        array = _as_array(value)
        if array is not None and array.ndim == 1 and array.dtype.kind in "iub":
            is_masked = mask is not None and mask.shape == array.shape
            array = array[mask != 0] if is_masked else np.trim_zeros(array, "b")
        leaf = _leaf(value if array is None else array)
        if leaf.projection is None:
            checksum = zlib.crc32(leaf.digest, checksum)
        else:  # weighted by its place, so that two parts cannot be swapped
            projection, squares = projection + leaf.projection * (1 + place / 7), squares + leaf.norm**2
    return checksum, projection, math.sqrt(squares)


def _holds_numbers(value: object) -> bool:
    return all(type(item) in (int, float) for item in (value if isinstance(value, list | tuple) else [value]))


def differing_parts(first: Sequence[Fingerprint], second: Sequence[Fingerprint]) -> set[str]:
    return {
        path
        for one, other in zip(first, second, strict=False)
        for path in one.keys() | other.keys()
        if path not in one or not one[path].matches(other.get(path))
    }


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


@functools.cache
def _weights() -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).standard_normal(_WEIGHTS)
