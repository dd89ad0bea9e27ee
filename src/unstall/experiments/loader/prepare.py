"""Sets the recorder up before the target runs, since a target may draw its split and start its workers early."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from unstall.capture import switch
from unstall.capture.manual import Manual
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session, StepWatcher
from unstall.capture.state.track import Track
from unstall.experiments.harness.loaders import seed_generators


class AfterTakeover:
    """Keeps `--trace` from spending its window on the steps that a script takes before its loader is taken."""

    has_come = False

    def __init__(self, make: Callable[[Session], StepWatcher], session: Session) -> None:
        self._watcher = make(session)

    def step_begins(self, track: Track, evaluating: bool) -> None:
        if self.has_come:
            self._watcher.step_begins(track, evaluating)

    def close(self) -> None:
        self._watcher.close()


def prepare(arguments: dict[str, Any]) -> None:
    """numpy and torch are left for the target to import: scripts set their thread counts first."""
    recorder().meter.keep_on()  # The time in our hooks is taken out of each batch's.
    guard = recorder().guard("transforms")

    def on_torch(torch: Any) -> None:
        from unstall.experiments.loader.timed_transforms import time_transforms_of

        searched: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        def before_iter(args: tuple[Any, ...], _: object) -> None:
            if id(args[0]) not in searched:
                searched[id(args[0])] = args[0]
                time_transforms_of(args[0])

        guard.hook(torch.utils.data.DataLoader, "__iter__", before_iter, lambda *_: None)
        watchers = recorder().step_watchers
        watchers[:] = [(owner, functools.partial(AfterTakeover, make)) for owner, make in watchers]

    recorder().when_imported("torch", guard, on_torch)
    if arguments["seed"] is not None:
        seed_generators(arguments["seed"])


def manual() -> Manual:
    """What stands behind `unstall.tag` and its like."""
    assert switch.manual is not None, "the environment switches recording on"
    return switch.manual


def recorder() -> Recorder:
    return manual().recorder
