"""The files of a dataset's slowest samples, found without running any of its code."""

from __future__ import annotations

import dis
import heapq
import os
import re
from pathlib import PurePath
from types import FunctionType
from typing import Any

from unstall.capture.hooking.inspection import instance_dict

# A sample is slow if it takes this long, and this many times as long as the others of its batch.
SLOW_NS, SLOW_TIMES = 10_000_000, 3
_MOST_KEPT = 5  # a sample is named only if it is among this many slowest so far
_DEEPEST = 2  # a dataset may leave its list to a reader
_FILE_NAME = re.compile(r"[^\s/]{1,120}\.[A-Za-z]\w{1,4}")


class SlowFiles:
    def __init__(self) -> None:
        self._slowest: dict[tuple[int, type], list[float]] = {}  # by process and kind of dataset

    def name_of(self, dataset: Any, index: int, took_ns: float) -> str | None:
        slowest = self._slowest.setdefault((os.getpid(), type(dataset)), [0.0] * _MOST_KEPT)
        return file_name(dataset, index) if index >= 0 and heapq.heappushpop(slowest, took_ns) < took_ns else None


def file_name(dataset: Any, index: int, depth: int = _DEEPEST) -> str | None:
    """Without its folder. Only a list whose length is the dataset's can be trusted to have an item for each sample."""
    samples: Any = _what_len_counts(dataset)
    if type(samples) not in (list, tuple):
        return file_name(samples, index, depth - 1) if depth > 1 and samples is not None else None
    item = samples[index] if index < len(samples) else None
    path = item[0] if type(item) in (list, tuple) and item else item  # ImageFolder keeps a label with each
    is_path = type(path) is str or (issubclass(type(path), PurePath) and type(path).__module__.startswith("pathlib"))
    name = os.path.basename(str(path).partition("?")[0]) if is_path else ""
    return name if _FILE_NAME.fullmatch(name) else None


def _what_len_counts(dataset: Any) -> Any:
    """The attribute in a `__len__` that is just `len(self.attribute)`."""
    method = next((vars(kind)["__len__"] for kind in type(dataset).__mro__ if "__len__" in vars(kind)), None)
    if not isinstance(method, FunctionType):
        return None
    code = method.__code__
    is_plain = len(code.co_names) == 2 and code.co_names[0] == "len"
    is_plain &= not any(each.opname.startswith("BINARY") for each in dis.get_instructions(code))
    return instance_dict(dataset).get(code.co_names[1]) if is_plain else None
