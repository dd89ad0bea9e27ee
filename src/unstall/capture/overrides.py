"""Applies `--set` to the job's loaders. A loader that cannot take a setting is left as it is."""

from __future__ import annotations

import multiprocessing
import weakref
from typing import Any

from unstall.capture.guard import say
from unstall.capture.options import Options
from unstall.capture.sharding import shards_itself
from unstall.settings import needs_workers, parse_settings, settings_for
from unstall.store.notes import Setting

DEFAULT_PREFETCH_FACTOR = 2
_ITERABLE = 1  # torch's _DatasetKind


class Overrides:
    def __init__(self, options: Options) -> None:
        self._settings = parse_settings(options.settings)
        self._force = options.force
        self._applied: weakref.WeakKeyDictionary[Any, dict[str, Setting]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def applied_to(self, loader: Any) -> dict[str, Setting]:
        return self._applied.get(loader, {}) if self._settings else {}

    def apply(self, loader: Any, dataset: str) -> None:
        values = settings_for(self._settings, dataset)
        if not values or loader in self._applied:
            return
        reason = obstacle(loader, values, self._force)
        self._applied[loader] = {} if reason else dict(values)
        if reason is None:
            change(loader, values)
        elif dataset not in self._said and not multiprocessing.current_process().daemon:
            self._said.add(dataset)
            say(f"the {dataset} loader is left unchanged: {reason}")


def obstacle(loader: Any, values: dict[str, int | bool], force: bool = False) -> str | None:
    """Why the loader cannot take these settings, if it cannot."""
    workers = values.get("num_workers", loader.num_workers)
    for name, value in values.items():
        if not hasattr(loader, name):
            return f"this torch has no {name}."
        if not workers and needs_workers(name, value):
            return f"{name}={value} needs workers, and it has none."
    if getattr(loader, "_iterator", None) is not None:
        return "its persistent workers are already running."
    if workers and not loader.num_workers and multiprocessing.current_process().daemon:
        return "it runs in a daemon process, which may not start workers."
    if force:
        return None
    if loader._dataset_kind == _ITERABLE and workers > max(1, loader.num_workers) and not shards_itself(loader.dataset):
        return "its iterable dataset is not known to shard itself, so more workers could repeat data (see --force)."
    if loader.num_workers and not workers and loader.worker_init_fn is not None:
        return "with no workers its worker_init_fn would never run (see --force)."
    return None


def change(loader: Any, values: dict[str, int | bool]) -> None:
    """Written past `__setattr__`, which refuses some of these once the loader is made."""
    state = vars(loader)
    state.update(values)
    if loader.num_workers:
        state["prefetch_factor"] = loader.prefetch_factor or DEFAULT_PREFETCH_FACTOR
    else:
        state.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        loader.multiprocessing_context = None
