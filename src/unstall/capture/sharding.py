"""Whether an iterable dataset gives each worker its own share. If not, every added worker repeats the data."""

from __future__ import annotations

import functools
from types import CodeType, FunctionType
from typing import Any

from unstall.capture.libraries import facts_of, library_of

_SHARDING_NAMES = frozenset({"get_worker_info", "split_by_worker"})


def shards_itself(dataset: Any) -> bool:
    return any(map(_shards, (dataset, getattr(dataset, "__dict__", {}).get("dataset"))))


def _shards(dataset: Any) -> bool:
    library = library_of(dataset)
    kind: type = type(dataset)
    if library == "webdataset":
        facts = facts_of(dataset)
        return bool(facts["split_by_worker"] or facts["resampled"])
    return library is not None or _class_shards(kind)


@functools.lru_cache(maxsize=64)
def _class_shards(kind: type) -> bool:
    for owner in kind.__mro__:
        if owner.__module__.partition(".")[0] == "litdata":
            return True
        if any(isinstance(member, FunctionType) and _asks_which_worker(member) for member in vars(owner).values()):
            return True
    return False


def _asks_which_worker(method: FunctionType) -> bool:
    """Whether the method, or a function that it names, looks up the worker that it runs in."""
    names = _names_in(method.__code__)
    for helper in [method.__globals__.get(name) for name in names]:
        if isinstance(helper, FunctionType):
            names |= _names_in(helper.__code__) | {helper.__name__}
    return not _SHARDING_NAMES.isdisjoint(names)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
