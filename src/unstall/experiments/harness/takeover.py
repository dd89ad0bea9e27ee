"""Stops a running script where it first asks a DataLoader for a training batch, and hands that loader over."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from unstall.capture.hooking.guard import Arguments, Guard, Keywords, Meter
from unstall.capture.hooking.imports import ImportWatcher
from unstall.capture.hooks.data.loader import hook_dataloader
from unstall.capture.state.stacks import is_users, lines_of
from unstall.capture.state.track import PerThread
from unstall.experiments.harness.loaders import loader_name, stop_iterator
from unstall.experiments.harness.step import RealSteps, Step
from unstall.masking import mask_message

# A script may warm its model up on made-up data. More updates than this are training.
_WARMUP_UPDATES = 10
_LOADERS_LISTED = 10
_USE_A_FACTORY = "Name a function that returns the batches, as module:factory."


@dataclass(frozen=True)
class Rules:
    """Which of a script's loaders is taken, and when."""

    pick: str | None = None
    """What the user gave as `--loader`. By default, the loader that is first read outside `no_grad`."""
    times_steps: bool = False
    """The script first trains for a few steps, which gives `Taken.step`."""
    if_distributed: str | None = None
    """The error for a target that joins a process group. By default it may."""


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
    step: Step | None = None


class Takeover:
    """The callbacks run on the thread that asked for the batch, and end the process."""

    def __init__(
        self, rules: Rules, on_taken: Callable[[Taken], NoReturn], on_failure: Callable[[str], NoReturn]
    ) -> None:
        self.loaders: list[SeenLoader] = []
        self._rules = rules
        self._on_taken = on_taken
        self._on_failure = on_failure
        self._real_steps = RealSteps()
        self._trained_on: SeenLoader | None = None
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
        picked = self._picked() or self._trained_on
        if picked is not None:
            self._hand_over(picked)
        self._give_up(how)

    def stop_workers(self, of: SeenLoader | None = None) -> None:
        for iterator, seen in list(self._loader_of.items()):
            if of is None or seen is of:
                stop_iterator(seen.loader, iterator)

    def before_iter(self, args: Arguments, _: Keywords) -> object:
        self._open_calls.append(None)
        return args[0]

    def after_iter(self, _loader: object, _iterator: object, _error: object) -> None:
        self._open_calls.pop()

    def before_next(self, args: Arguments, _: Keywords) -> tuple[SeenLoader | None] | None:
        if not self._watching():
            return None
        wanted = None if self._open_calls else self._wanted(self._loader_of.get(args[0]))
        if wanted is not None:
            self._trained_on = wanted
            self._real_steps.end()
            if (self._real_steps.are_enough or not self._rules.times_steps) and self._decided.acquire(blocking=False):
                self._hand_over(wanted)
        self._open_calls.append(None)
        return (wanted,)

    def after_next(self, wanted: tuple[SeenLoader | None], _batch: object, error: BaseException | None) -> None:
        self._open_calls.pop()
        if wanted[0] is not None and error is None and self._rules.times_steps:
            self._real_steps.begin()

    def _hook(self, torch: Any, import_s: float) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self._started += import_s
        guard = Guard("takeover", self._on_failed_hook, Meter(), PerThread())
        hooking_next = functools.partial(guard.around, before=self.before_next, after=self.after_next)
        hook_dataloader(guard, torch, self._on_new_loader, self, hooking_next)
        # Subclasses may call neither `DataLoader.__init__` nor `DataLoader.__iter__`, but their iterators call this.
        guard.hook(torch.utils.data.dataloader._BaseDataLoaderIter, "__init__", self._before_new_iterator)
        guard.hook(torch.multiprocessing, "start_processes", self._before_new_ranks)
        if (refusal := self._rules.if_distributed) and torch.distributed.is_available():
            guard.hook(torch.distributed, "init_process_group", lambda *_: self._on_failure(refusal))
        register_optimizer_step_pre_hook(self._on_update)

    def _on_failed_hook(self, _name: str, cause: str) -> None:
        self._on_failure(f"The target's loaders could not be followed: {mask_message(cause)}")

    def _on_new_loader(self, loader: Any, _result: object, error: BaseException | None) -> None:
        if error is None:
            self._note(loader)

    def _before_new_iterator(self, args: Arguments, kwargs: Keywords) -> None:
        self._loader_of[args[0]] = self._note(args[1] if args[1:] else kwargs["loader"])

    def _before_new_ranks(self, *_: object) -> None:
        if self._watching():
            self._on_failure(f"The script starts its own ranks, whose loaders are out of reach. {_USE_A_FACTORY}")

    def _on_update(self, *_: object) -> None:
        self._updates += 1
        if self._updates > _WARMUP_UPDATES and self._watching():
            self.script_ended("The script began to train")

    def _watching(self) -> bool:
        return not self._decided.locked() and os.getpid() == self._pid

    def _wanted(self, asked: SeenLoader | None) -> SeenLoader | None:
        """A picked loader is taken at any loader's `next()`, or an epoch of training would come before it."""
        if self._rules.pick is not None:
            return self._picked()
        torch = sys.modules["torch"]
        return asked if torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else None

    def _picked(self) -> SeenLoader | None:
        pick = self._rules.pick
        matching = [seen for seen in self.loaders if pick is not None and seen.matches(pick)]
        if len({seen.where for seen in matching}) > 1:
            self._on_failure(f"--loader {pick} fits several loaders. Give a number: {_listed(matching)}.")
        return matching[-1] if matching else None

    def _hand_over(self, wanted: SeenLoader) -> NoReturn:
        self.stop_workers(of=wanted)
        step = self._real_steps.typical()
        self._on_taken(Taken(wanted.loader, wanted.name, wanted.made_after_s, self.loaders, step=step))

    def _give_up(self, how: str) -> NoReturn:
        if not self.loaders:
            self._on_failure(f"{how} without making a DataLoader. {_USE_A_FACTORY}")
        listed = _listed(self.loaders)
        if self._rules.pick is not None:
            self._on_failure(f"{how} with no loader that fits --loader {self._rules.pick}. It made {listed}.")
        self._on_failure(f"{how} without taking a batch outside no_grad. Pick a loader with --loader: {listed}.")

    def _note(self, loader: Any) -> SeenLoader:
        for seen in self.loaders:
            if seen.loader is loader:
                return seen
        elapsed = time.perf_counter() - self._started
        self.loaders.append(SeenLoader(loader, len(self.loaders) + 1, loader_name(loader), _users_line(), elapsed))
        return self.loaders[-1]


def _listed(loaders: list[SeenLoader]) -> str:
    return "; ".join(map(str, loaders[:_LOADERS_LISTED])) + ("; ..." if loaders[_LOADERS_LISTED:] else "")


def _users_line() -> str:
    lines = (f"{os.path.basename(file)}:{line}" for file, line, _ in lines_of(sys._getframe()) if is_users(file))
    return next(lines, "an unknown line")


class _TorchImport(ImportWatcher):
    """Calls back with torch, and the seconds that it took to import."""

    def __init__(self, callback: Callable[[Any, float], None]) -> None:
        super().__init__()
        self._began = time.perf_counter()
        self.when_imported("torch", lambda torch: callback(torch, time.perf_counter() - self._began))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name == "torch":
            self._began = time.perf_counter()
        return super().find_spec(name, path, target)
