"""Stops a running script where it first asks a DataLoader for a training batch, and hands that loader over."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

from unstall.capture.hooking.imports import ImportWatcher
from unstall.experiments.harness.loaders import loader_name, stop_iterator

# A script may warm its model up on made-up data. More updates than this are training.
_WARMUP_UPDATES = 10
_USE_A_FACTORY = "Name a function that returns the batches, as module:factory."
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(os.path.dirname(__file__))))


@dataclass(frozen=True)
class SeenLoader:
    """A DataLoader that the target made. `number`, `name` and `where` are each a valid `--loader`."""

    loader: Any
    number: int
    name: str
    where: str
    made_after_s: float

    def matches(self, pick: str) -> bool:
        return pick in (str(self.number), self.name, self.where)

    def __str__(self) -> str:
        return f"{self.number}: {self.name} at {self.where}"


@dataclass(frozen=True)
class Taken:
    """What a task is given. No epoch of `batches` is under way."""

    batches: Iterable[Any]
    name: str
    construction_s: float
    """The factory's call, or the script from its start to the loader's creation, less importing torch."""
    loaders: list[SeenLoader]
    """Every DataLoader made so far, those inside a chain too. It grows while the task runs."""
    factory: Callable[[], Iterable[Any]] | None = None
    """Makes `batches` anew. A script has none."""


class Takeover:
    """The callbacks run on the thread that asked for the batch, and end the process."""

    def __init__(
        self, pick: str | None, on_taken: Callable[[Taken], NoReturn], on_failure: Callable[[str], NoReturn]
    ) -> None:
        self.loaders: list[SeenLoader] = []
        # May make the script's own pull, and give its batch, to put the take-over off.
        self.let_pull: Callable[[Callable[[], Any]], tuple[Any] | None] = lambda _: None
        self._put_off: SeenLoader | None = None
        self._pick = pick
        self._on_taken = on_taken
        self._on_failure = on_failure
        self._loader_of: weakref.WeakKeyDictionary[Any, SeenLoader] = weakref.WeakKeyDictionary()
        self._pid = os.getpid()
        self._started = time.perf_counter()
        self._open_calls: list[None] = []  # A list, since appending and popping are atomic.
        self._updates = 0
        self._decided = threading.Lock()

    def install(self) -> None:
        """torch is hooked when the script imports it, as scripts set its environment variables first."""
        _TorchImport(self._hook)

    def stand_by(self) -> None:
        """Keep track of loaders, but take none."""
        self._decided.acquire()

    def script_ended(self, how: str) -> NoReturn:
        self._decided.acquire()  # Waits for good if another thread is running the task.
        picked = self._picked() or self._put_off
        if picked is not None:
            self._hand_over(picked)
        self._give_up(how)

    def refuse(self, owner: object, name: str, why: str) -> None:
        _wrap(owner, name, lambda *_, **__: self._on_failure(why))

    def stop_workers(self) -> None:
        for iterator, seen in list(self._loader_of.items()):
            stop_iterator(seen.loader, iterator)

    def _hook(self, import_s: float) -> None:
        import torch.multiprocessing
        from torch.optim.optimizer import register_optimizer_step_pre_hook
        from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

        self._started += import_s
        _wrap(DataLoader, "__init__", self._on_new_loader)
        _wrap(DataLoader, "__iter__", self._as_loader_call)
        _wrap(_BaseDataLoaderIter, "__init__", self._on_new_iterator)
        _wrap(_BaseDataLoaderIter, "__next__", self._on_next)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            _wrap(module, "start_processes", self._on_new_ranks)
        register_optimizer_step_pre_hook(self._on_update)

    def _on_new_loader(self, init: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        self._note(loader)

    def _on_new_iterator(self, init: Callable[..., None], iterator: Any, loader: Any) -> None:
        init(iterator, loader)
        self._loader_of[iterator] = self._note(loader)  # Some subclasses never call DataLoader.__init__.

    def _on_next(self, pull: Callable[[Any], Any], iterator: Any) -> Any:
        if not self._watching():
            return pull(iterator)
        if not self._open_calls:
            wanted = self._wanted(self._loader_of[iterator])
            if wanted is not None and (batch := self._let_pull(wanted, pull, iterator)):
                return batch[0]
            if wanted is not None and self._decided.acquire(blocking=False):
                self._hand_over(wanted)
        return self._as_loader_call(pull, iterator)

    def _let_pull(self, wanted: SeenLoader, pull: Callable[[Any], Any], iterator: Any) -> tuple[Any] | None:
        self._put_off = wanted
        return self.let_pull(lambda: self._as_loader_call(pull, iterator))

    def _as_loader_call(self, call: Callable[[Any], Any], subject: Any) -> Any:
        self._open_calls.append(None)
        try:
            return call(subject)
        finally:
            self._open_calls.pop()

    def _on_update(self, *_: object) -> None:
        self._updates += 1
        if self._updates > _WARMUP_UPDATES and self._watching():
            self.script_ended("The script began to train")

    def _on_new_ranks(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._watching():
            self._on_failure(f"The script starts its own ranks, whose loaders are out of reach. {_USE_A_FACTORY}")
        return start(*args, **kwargs)

    def _watching(self) -> bool:
        return not self._decided.locked() and os.getpid() == self._pid

    def _wanted(self, asked: SeenLoader) -> SeenLoader | None:
        """A picked loader is taken at any loader's `next()`, or an epoch of training would come before it."""
        if self._pick is not None:
            return self._picked()
        torch = sys.modules["torch"]
        return asked if torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None

    def _picked(self) -> SeenLoader | None:
        matching = [seen for seen in self.loaders if self._pick is not None and seen.matches(self._pick)]
        if len({seen.where for seen in matching}) > 1:
            self._on_failure(f"--loader {self._pick} fits several loaders. Give a number: {_listed(matching)}.")
        return matching[-1] if matching else None

    def _hand_over(self, wanted: SeenLoader) -> NoReturn:
        for iterator, seen in list(self._loader_of.items()):
            if seen is wanted:
                stop_iterator(seen.loader, iterator)
        self._on_taken(Taken(wanted.loader, wanted.name, wanted.made_after_s, self.loaders))

    def _give_up(self, how: str) -> NoReturn:
        if not self.loaders:
            self._on_failure(f"{how} without making a DataLoader. {_USE_A_FACTORY}")
        listed = _listed(self.loaders)
        if self._pick is not None:
            self._on_failure(f"{how} with no loader that fits --loader {self._pick}. It made {listed}.")
        self._on_failure(f"{how} without taking a batch outside no_grad. Pick a loader with --loader: {listed}.")

    def _note(self, loader: Any) -> SeenLoader:
        for seen in self.loaders:
            if seen.loader is loader:
                return seen
        elapsed = time.perf_counter() - self._started
        self.loaders.append(SeenLoader(loader, len(self.loaders) + 1, loader_name(loader), _users_line(), elapsed))
        return self.loaders[-1]


def _listed(loaders: list[SeenLoader]) -> str:
    return "; ".join(map(str, loaders[:10])) + ("; ..." if loaders[10:] else "")


def _users_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(("<", *_NOT_THE_USERS)) and "-packages" not in path:
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


class _TorchImport(ImportWatcher):
    """Calls back with the seconds that torch took to import."""

    def __init__(self, callback: Callable[[float], None]) -> None:
        super().__init__()
        self._began = time.perf_counter()
        self.when_imported("torch", lambda _: callback(time.perf_counter() - self._began))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "torch":
            self._began = time.perf_counter()
        return super().find_spec(name, path, target)
