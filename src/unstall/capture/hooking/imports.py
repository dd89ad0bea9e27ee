"""Calls a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], None]


class ImportWatcher:
    def __init__(self) -> None:
        self._waiting: dict[str, list[Callback]] = {}

    def when_imported(self, name: str, callback: Callback) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
            return
        self._waiting.setdefault(name, []).append(callback)
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]  # a new list, since an import may be walking the old one

    def close(self) -> None:
        self._waiting.clear()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting or self not in sys.meta_path:  # the job may have wrapped its finders
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec, self._notify)  # type: ignore[assignment]
                return spec
        return None

    def _notify(self, name: str) -> None:
        if name in sys.modules:  # if not, the job has run a private copy of it
            for callback in self._waiting.pop(name, ()):
                callback(sys.modules[name])


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, notify: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)  # a copy is asked before it has one

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._notify(self._spec.name)
