"""The tensors in a module's arguments and results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from unstall.capture.hooking.inspection import leaves, members

MAX_DEPTH = 4
MAX_ITEMS = 1024


def tensors_in(value: Any, tensor: type) -> list[Any]:
    """Each once, in order."""
    if issubclass(type(value), tensor):
        return [value]
    found = (leaf for _, leaf in leaves(value, _parts_of, MAX_DEPTH) if issubclass(type(leaf), tensor))
    return list({id(each): each for each in found}.values())


def _parts_of(value: Any) -> Iterator[tuple[int, Any]] | None:
    is_container = issubclass(type(value), tuple | list | Mapping) or hasattr(type(value), "__dataclass_fields__")
    return enumerate(members(value, MAX_ITEMS)[0]) if is_container else None


def size_of(tensor: Any) -> int:
    is_lazy = hasattr(type(tensor), "materialize")  # a parameter of a lazy module that has not run
    return 0 if is_lazy else int(tensor.numel() * tensor.element_size())


def shape_of(tensor: Any) -> list[int]:
    return [] if tensor.is_nested else list(tensor.shape)
