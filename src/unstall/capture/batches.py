"""What a batch holds, found in bounded time and without touching a device."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from unstall.store.tables import UNKNOWN

MAX_DEPTH = 4
# Of a longer list only this many items are looked at, and taken to stand for the rest.
MAX_ITEMS = 16
FINGERPRINT_VALUES = 256
_MAX_COUNT = 2**31 - 1


class Contents:
    __slots__ = ("nbytes", "positions", "rows", "tensors", "tokens")

    def __init__(self) -> None:
        self.tensors = self.nbytes = self.rows = 0
        self.tokens = self.positions = UNKNOWN


def describe(batch: Any, tensor: type) -> Contents:
    contents = Contents()
    if batch is not None:
        _add(contents, batch, tensor, 1.0, MAX_DEPTH)
        contents.rows = contents.rows or (len(batch) if type(batch) is list else 1)
    return contents


def _add(contents: Contents, value: Any, tensor: type, copies: float, depth: int) -> None:
    if (is_tensor := isinstance(value, tensor)) or (type(value) is not list and _is_array(value)):
        contents.tensors += round(copies) if is_tensor else 0
        if _is_dense(value):
            contents.nbytes += round(copies * value.nbytes)
            contents.rows = contents.rows or (value.shape[0] if value.ndim else 0)
    elif isinstance(value, str | bytes | bytearray):
        contents.nbytes += round(copies * len(value))
    elif isinstance(value, int | float):
        contents.nbytes += round(copies * 8)
    elif depth and (items := _items(value)):
        if contents.tokens == UNKNOWN and isinstance(value, Mapping) and "input_ids" in value:
            contents.tokens, contents.positions = _count_tokens(value, tensor)
        copies *= max(1, len(items) / MAX_ITEMS)
        for item in itertools.islice(items, MAX_ITEMS):
            _add(contents, item, tensor, copies, depth - 1 if len(items) < MAX_ITEMS else min(depth - 1, 1))


def _items(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if not isinstance(value, dict):
        value = getattr(value, "__dict__", {})  # a dataclass, or a UserDict such as a tokenizer's output
    return value.values()


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "shape")


def _is_dense(value: Any) -> bool:
    layout = getattr(value, "layout", None)
    return layout is None or (_is_strided(layout) and not value.is_nested)


@functools.cache
def _is_strided(layout: object) -> bool:
    return str(layout) == "torch.strided"


def _host_array(value: Any, tensor: type) -> Any:
    """A numpy view of a tensor or array, or None if getting one would copy, synchronise or fail."""
    if type(value) is tensor:
        try:
            return value.detach().numpy() if value.is_cpu else None  # type: ignore[attr-defined]
        except (TypeError, RuntimeError):
            return None
    return value if _is_array(value) and not value.dtype.hasobject else None


def _count_tokens(batch: Mapping[str, Any], tensor: type) -> tuple[int, int]:
    """Real tokens, and all positions. With no mask, every position is taken for a token."""
    ids = batch["input_ids"]
    if not (isinstance(ids, tensor) or _is_array(ids)) or not _is_dense(ids):
        return UNKNOWN, UNKNOWN
    positions = min(ids.nbytes // ids.itemsize, _MAX_COUNT)
    mask = _host_array(batch.get("attention_mask"), tensor)
    is_padded = mask is not None and mask.size == positions
    return int((mask != 0).sum()) if is_padded else positions, positions


def fingerprint(value: Any, tensor: type) -> int:
    """Equal for equal batches, in any process. Never 0, except where nothing in it can be read."""
    checksum = 0
    for piece in itertools.islice(_pieces(value, tensor, MAX_DEPTH), MAX_ITEMS * MAX_DEPTH):
        checksum = zlib.crc32(piece, checksum) or 1
    return checksum


def _pieces(value: Any, tensor: type, depth: int) -> Iterator[bytes]:
    if (array := _host_array(value, tensor)) is not None:
        yield array.flat[:: array.size // FINGERPRINT_VALUES | 1].tobytes()
    elif isinstance(value, str | bytes):
        yield repr(value[:FINGERPRINT_VALUES]).encode()
    elif isinstance(value, int | float):
        yield repr(value).encode()
    elif depth and not isinstance(value, tensor):
        for item in itertools.islice(_items(value), MAX_ITEMS):
            yield from _pieces(item, tensor, depth - 1)
