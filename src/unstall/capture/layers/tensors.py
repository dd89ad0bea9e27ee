"""The tensors in a module's arguments and results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 4
MAX_ITEMS = 1024


def tensors_in(value: Any, tensor: type) -> list[Any]:
    """Each once, in order."""
    if isinstance(value, tensor):
        return [value]
    return list({id(each): each for each in _walk(value, tensor, MAX_DEPTH)}.values())


def _walk(value: Any, tensor: type, depth: int) -> Iterator[Any]:
    if isinstance(value, tensor):
        yield value
    elif depth:
        for item in itertools.islice(_items(value), MAX_ITEMS):
            yield from _walk(item, tensor, depth - 1)


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return getattr(value, "__dict__", {}).values() if dataclasses.is_dataclass(value) else ()


def size_of(tensor: Any) -> int:
    is_lazy = hasattr(type(tensor), "materialize")  # a parameter of a lazy module that has not run
    return 0 if is_lazy else int(tensor.numel() * tensor.element_size())


def shape_of(tensor: Any) -> list[int]:
    return [] if tensor.is_nested else list(tensor.shape)
