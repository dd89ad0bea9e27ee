"""Applies `--set` to the job's loaders. A setting that a loader cannot take is left as it is."""

from __future__ import annotations

import dataclasses
import multiprocessing
import sys
import weakref
from typing import Any

from unstall.capture.datasets.libraries import is_from
from unstall.capture.hooking.guard import say
from unstall.capture.options import Options
from unstall.capture.state.identity import this_rank
from unstall.obstacles import obstacles_to
from unstall.settings import LOADER_NAMES, needs_workers, parse_settings, settings_for
from unstall.timeline.facts import LoaderSettings, Setting

DEFAULT_PREFETCH_FACTOR = 2
_CHANGEABLE = (*LOADER_NAMES, "timeout", "_DataLoader__multiprocessing_context")
Values = dict[str, int | bool]


@dataclasses.dataclass
class _Override:
    own: dict[str, Any]  # the job's values
    applied: Values = dataclasses.field(default_factory=dict)


class Overrides:
    def __init__(self, options: Options) -> None:
        self._settings = parse_settings(options.settings)
        self._force = options.force
        self._overrides: weakref.WeakKeyDictionary[Any, _Override] = weakref.WeakKeyDictionary()
        self._said: set[str] = set()

    def wanted_for(self, dataset: str) -> Values:
        return settings_for(self._settings, dataset)

    def applied_to(self, loader: Any) -> dict[str, Setting]:
        return dict(self._overrides[loader].applied) if self._settings and loader in self._overrides else {}

    def apply(self, loader: Any, facts: LoaderSettings) -> None:
        """Called before every epoch, since what the job has done by then may rule a setting out."""
        wanted = self.wanted_for(facts.dataset)
        if loader not in self._overrides:
            if getattr(loader, "_iterator", None) is not None:
                self._say(f"the {facts.dataset} loader is left unchanged: its persistent workers are already running.")
                return
            self._overrides[loader] = _Override(
                {name: vars(loader)[name] for name in _CHANGEABLE if name in vars(loader)}
            )
        if vars(loader).get("_initial_iter_for_state_dict"):
            return  # a StatefulDataLoader has made this epoch's iterator already
        override = self._overrides[loader]
        facts = dataclasses.replace(
            facts, **{name: override.own[name] for name in LOADER_NAMES if name in override.own}
        )
        values, reason = self._allowed(loader, facts, wanted)
        if reason is not None:
            left = ", ".join(f"{name}={value}" for name, value in wanted.items() if name not in values)
            outcome = f"does not take {left}" if values or override.applied else "is left unchanged"
            self._say(f"the {facts.dataset} loader {outcome}: {reason}")
        if values == override.applied:
            return
        if facts.is_resumable and values.get("num_workers", facts.num_workers) != facts.num_workers:
            workers = values["num_workers"]
            self._say(f"a state saved from the {facts.dataset} loader will load only with num_workers={workers}.")
        if getattr(loader, "_iterator", None) is not None:
            loader._iterator = None  # its workers end once the job has let go of it too
        vars(loader).update(override.own)
        override.applied = values
        if values:
            change(loader, values)

    def _allowed(self, loader: Any, facts: LoaderSettings, wanted: Values) -> tuple[Values, str | None]:
        """The settings that can be applied, and the first reason for leaving one out."""
        if reason := why_impossible(loader, facts.num_workers, wanted):
            return {}, reason
        rank, values = this_rank(), dict(wanted)
        trains = None if sys.modules["torch"].is_grad_enabled() else False
        while not self._force and (
            found := obstacles_to(facts, values, ranks=rank.world_size if rank else 1, trains_alone=trains)
        ):
            reason = reason or f"{found[0].reason} (see --force). {found[0].edit}."
            del values[found[0].setting]
            if not values.get("num_workers", facts.num_workers):
                values = {name: value for name, value in values.items() if not needs_workers(name, value)}
        return values, reason

    def _say(self, message: str) -> None:
        if message not in self._said and not multiprocessing.current_process().daemon:
            self._said.add(message)
            say(message)


def why_impossible(loader: Any, own_workers: int, values: Values) -> str | None:
    """What `--force` cannot overrule."""
    workers = values.get("num_workers", own_workers)
    for name, value in values.items():
        if not hasattr(loader, name):
            return f"this torch has no {name}."
        if not workers and needs_workers(name, value):
            return f"{name}={value} needs workers, and it has none."
    if workers and not own_workers and multiprocessing.current_process().daemon:
        return "it runs in a daemon process, which may not start workers."
    if (saved := _workers_of_loaded_state(loader)) not in (None, workers):
        return f"the state that it resumes from was saved with num_workers={saved}."
    return None


def is_resumable(loader: Any) -> bool:
    return is_from(loader, "torchdata", "StatefulDataLoader")


def _workers_of_loaded_state(loader: Any) -> int | None:
    state = vars(loader).get("next_iter_state") if is_resumable(loader) else None
    return len(state.get("_snapshot", {}).get("_worker_snapshots", ())) if state else None


def change(loader: Any, values: Values) -> None:
    """Written past `__setattr__`, which refuses some of these once the loader is made."""
    state = vars(loader)
    state.update(values)
    if loader.num_workers:
        state["prefetch_factor"] = loader.prefetch_factor or DEFAULT_PREFETCH_FACTOR
    else:
        state.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        loader.multiprocessing_context = None
