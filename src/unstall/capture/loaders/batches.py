"""What a batch holds, found in bounded time and without touching a device or changing the batch."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from unstall.capture.hooking.inspection import host_array, is_array, is_dense, leaves, members, without_tensor_overrides
from unstall.timeline.codes import UNKNOWN

MAX_DEPTH = 4
# Of a longer list only this many items are looked at, and taken to stand for the rest.
MAX_ITEMS = 16
FINGERPRINT_VALUES = 256
_MAX_COUNT = 2**31 - 1
_TEXTS, _NUMBERS = (str, bytes, bytearray), (int, float)


class Contents:
    __slots__ = ("nbytes", "needed", "positions", "rows", "tensors", "tokens")

    def __init__(self) -> None:
        self.tensors = self.nbytes = self.rows = 0
        self.tokens = self.needed = self.positions = UNKNOWN


def describe(batch: Any, tensor: type) -> Contents:
    contents = Contents()
    if batch is not None:
        with without_tensor_overrides():
            _add(contents, batch, tensor, 1.0, MAX_DEPTH)
        contents.rows = contents.rows or (len(batch) if type(batch) is list else 1)
    return contents


def _add(contents: Contents, value: Any, tensor: Any, copies: float, depth: int) -> None:
    kind = type(value)
    if issubclass(kind, tensor):
        contents.tensors += round(copies)
        if is_dense(value):
            contents.nbytes += round(copies * tensor.numel(value) * tensor.element_size(value))
            contents.rows = contents.rows or (tensor.size(value, 0) if tensor.dim(value) else 0)
    elif kind is not list and is_array(value):
        contents.nbytes += round(copies * value.nbytes)
        contents.rows = contents.rows or (value.shape[0] if value.ndim else 0)
    elif issubclass(kind, _TEXTS):
        contents.nbytes += round(copies * _built_in(kind, _TEXTS).__len__(value))
    elif issubclass(kind, _NUMBERS):
        contents.nbytes += round(copies * 8)
    elif depth:
        if contents.tokens == UNKNOWN and issubclass(kind, dict):
            contents.tokens, contents.needed, contents.positions = _count_tokens(value, tensor)
        items, count = members(value, MAX_ITEMS)
        copies *= max(1, count / MAX_ITEMS)
        for item in items:
            _add(contents, item, tensor, copies, depth - 1 if count < MAX_ITEMS else min(depth - 1, 1))


def _built_in(kind: type, choices: tuple[type, ...]) -> Any:
    return kind if kind in choices else next(choice for choice in choices if issubclass(kind, choice))


def _count_tokens(batch: dict[str, Any], tensor: Any) -> tuple[int, int, int]:
    """Real tokens, the positions that its longest sequence needs, and all positions. With no mask, all are tokens."""
    ids: Any = dict.get(batch, "input_ids")
    if issubclass(type(ids), tensor) and is_dense(ids):
        positions = min(tensor.numel(ids), _MAX_COUNT)
    elif is_array(ids):
        positions = min(ids.size, _MAX_COUNT)
    else:
        return UNKNOWN, UNKNOWN, UNKNOWN
    mask = host_array(dict.get(batch, "attention_mask"), tensor)
    if mask is None or mask.size != positions or not positions or not mask.ndim:
        return positions, positions, positions
    lengths = (mask != 0).sum(axis=-1)
    return int(lengths.sum()), int(lengths.max()) * lengths.size, positions


def fingerprint(value: Any, tensor: type) -> int:
    """Equal for equal batches, in any process. Never 0, except where nothing in it can be read."""
    checksum = 0
    with without_tensor_overrides():
        for piece in itertools.islice(_pieces(value, tensor), MAX_ITEMS * MAX_DEPTH):
            checksum = zlib.crc32(piece, checksum) or 1
    return checksum


def _pieces(batch: Any, tensor: type) -> Iterator[bytes]:
    def parts_of(value: Any) -> Iterator[tuple[int, Any]] | None:
        is_leaf = issubclass(type(value), (tensor, _TEXTS, _NUMBERS)) or is_array(value)
        return None if is_leaf else enumerate(members(value, MAX_ITEMS)[0])

    for _, value in leaves(batch, parts_of, MAX_DEPTH):
        kind = type(value)
        if (array := host_array(value, tensor)) is not None:
            yield array.flat[:: array.size // FINGERPRINT_VALUES | 1].tobytes()
        elif issubclass(kind, _TEXTS):
            yield repr(_built_in(kind, _TEXTS).__getitem__(value, slice(FINGERPRINT_VALUES))).encode()
        elif issubclass(kind, _NUMBERS):
            yield _built_in(kind, _NUMBERS).__repr__(value).encode()
