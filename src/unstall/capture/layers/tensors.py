"""The tensors in a module's arguments and results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from unstall.capture.hooking.inspection import members

MAX_DEPTH = 4
MAX_ITEMS = 1024


def tensors_in(value: Any, tensor: type) -> list[Any]:
    """Each once, in order."""
    if issubclass(type(value), tensor):
        return [value]
    return list({id(each): each for each in _walk(value, tensor, MAX_DEPTH)}.values())


def _walk(value: Any, tensor: type, depth: int) -> Iterator[Any]:
    if issubclass(type(value), tensor):
        yield value
    elif depth and _is_container(type(value)):
        for item in members(value, MAX_ITEMS)[0]:
            yield from _walk(item, tensor, depth - 1)


def _is_container(kind: type) -> bool:
    return issubclass(kind, tuple | list | Mapping) or hasattr(kind, "__dataclass_fields__")


def size_of(tensor: Any) -> int:
    is_lazy = hasattr(type(tensor), "materialize")  # a parameter of a lazy module that has not run
    return 0 if is_lazy else int(tensor.numel() * tensor.element_size())


def shape_of(tensor: Any) -> list[int]:
    return [] if tensor.is_nested else list(tensor.shape)
