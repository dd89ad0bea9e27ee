"""Applies `--set` to the job's loaders. A loader that cannot take a setting is left as it is."""

from __future__ import annotations

import multiprocessing
import weakref
from typing import Any

from unstall.capture.guard import say
from unstall.capture.identity import this_rank
from unstall.capture.libraries import facts_of, is_from, library_of, unwrapped
from unstall.capture.options import Options
from unstall.capture.sharding import shards_itself
from unstall.settings import NAMES, needs_workers, parse_settings, settings_for
from unstall.store.notes import Setting

DEFAULT_PREFETCH_FACTOR = 2
_ITERABLE = 1  # torch's _DatasetKind
_CHANGEABLE = (*NAMES, "timeout", "_DataLoader__multiprocessing_context")


class Overrides:
    def __init__(self, options: Options) -> None:
        self._settings = parse_settings(options.settings)
        self._force = options.force
        self._applied: weakref.WeakKeyDictionary[Any, dict[str, Setting]] = weakref.WeakKeyDictionary()
        self._before: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def applied_to(self, loader: Any) -> dict[str, Setting]:
        return self._applied.get(loader, {}) if self._settings else {}

    def apply(self, loader: Any, dataset: str) -> None:
        values = settings_for(self._settings, dataset)
        if not values:
            return
        if loader in self._before and _workers_of_loaded_state(loader) not in (None, loader.num_workers):
            # Accelerate makes a first iterator before the job loads its checkpoint.
            vars(loader).update(self._before.pop(loader))
            del self._applied[loader]
        if loader in self._applied:
            return
        reason = obstacle(loader, values, self._force)
        self._applied[loader] = {} if reason else dict(values)
        if reason is not None:
            self._say(f"the {dataset} loader is left unchanged: {reason}")
            return
        if _is_stateful(loader) and values.get("num_workers", loader.num_workers) != loader.num_workers:
            self._before[loader] = {name: vars(loader)[name] for name in _CHANGEABLE if name in vars(loader)}
            self._say(
                f"a state saved from the {dataset} loader will load only with num_workers={values['num_workers']}."
            )
        change(loader, values)

    def _say(self, message: str) -> None:
        if message not in self._said and not multiprocessing.current_process().daemon:
            self._said.add(message)
            say(message)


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
    if (saved := _workers_of_loaded_state(loader)) not in (None, workers):
        return f"the state that it resumes from was saved with num_workers={saved}."
    if force:
        return None
    if _is_stateful(loader) and values.get("in_order") is False:
        return "with in_order=False a StatefulDataLoader cannot resume where it stopped (see --force)."
    if workers != loader.num_workers and (reason := _bound_to_worker_count(unwrapped(loader.dataset), workers)):
        return f"{reason} (see --force)."
    if loader._dataset_kind == _ITERABLE and workers > max(1, loader.num_workers) and not shards_itself(loader.dataset):
        return "its iterable dataset is not known to shard itself, so more workers could repeat data (see --force)."
    if loader.num_workers and not workers and loader.worker_init_fn is not None:
        return "with no workers its worker_init_fn would never run (see --force)."
    return None


def _is_stateful(loader: Any) -> bool:
    return is_from(loader, "torchdata", "StatefulDataLoader")


def _workers_of_loaded_state(loader: Any) -> int | None:
    state = vars(loader).get("next_iter_state") if _is_stateful(loader) else None
    return len(state.get("_snapshot", {}).get("_worker_snapshots", ())) if state else None


def _bound_to_worker_count(dataset: Any, workers: int) -> str | None:
    if library_of(dataset) != "webdataset":
        return None
    facts, rank = facts_of(dataset), this_rank()
    if facts["with_epoch"]:
        return "with_epoch() counts for each worker, so the epoch's length would change"
    ranks = rank.world_size if rank and facts["split_by_node"] else 1
    if facts["shards"] is not None and workers > (shards := facts["shards"] // ranks):
        return f"WebDataset fails in a worker that gets no shard, and this rank has {shards}"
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
