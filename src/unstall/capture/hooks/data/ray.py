"""Ray Data's batch iterators, and the end of a Ray Train worker, which is killed and so runs no `atexit`."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.loaders.iterables import Iterables
from unstall.capture.recorder import Recorder
from unstall.capture.state.stacks import Lines
from unstall.timeline.codes import LOADING

_FOR_TRAINING = frozenset({"iter_torch_batches", "iter_batches"})
_THREAD_RUNNER = "ray.train.v2._internal.execution.worker_group.thread_runner"


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    recorder.when_imported("ray.data.iterator", guard, functools.partial(_hook_batches, recorder, guard))
    recorder.when_imported(_THREAD_RUNNER, guard, functools.partial(_hook_training_thread, recorder, guard))


def _hook_batches(recorder: Recorder, guard: Guard, module: Any) -> None:
    iterables, package = Iterables(recorder, guard), os.path.dirname(module.__file__) + os.sep
    asked_for: weakref.WeakKeyDictionary[Any, tuple[Lines, Keywords]] = weakref.WeakKeyDictionary()

    def before(_args: Arguments, kwargs: Keywords) -> tuple[Lines, Keywords] | None:
        lines = iterables.here()
        entry = [function for _, _, function in itertools.takewhile(lambda line: line[0].startswith(package), lines)]
        if not entry or entry[-1] not in _FOR_TRAINING:  # take(), to_pandas() and the like come this way too
            return None
        facts = {name: _count(kwargs.get(name)) for name in ("prefetch_batches", "local_shuffle_buffer_size")}
        return lines, {"batch_size": _count(kwargs.get("batch_size")), "library": "ray", "library_facts": facts}

    def after(asked: tuple[Lines, Keywords], iterable: Any, error: BaseException | None) -> None:
        if error is None:
            asked_for[iterable] = asked

    original = module._IterableFromIterator.__iter__

    def iterate(iterable: Any) -> Any:
        asked, track = asked_for.get(iterable), recorder.local.track
        if asked is None or not guard.on or (track is not None and track.activity in LOADING):
            return original(iterable)
        return iterables.iterate(original(iterable), "RayData", asked[0], started=True, **asked[1])

    guard.hook(module.DataIterator, "_iter_batches", before, after)
    guard.wrap(module._IterableFromIterator, "__iter__", lambda _: iterate)


def _count(value: object) -> int | None:
    return value if type(value) is int else None


def _hook_training_thread(recorder: Recorder, guard: Guard, module: Any) -> None:
    def closing_afterwards(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        if len(args) != 2:
            return args, kwargs
        target = guard.around(args[1], lambda *_: True, lambda *_: recorder.close())
        return (args[0], functools.wraps(args[1])(target)), kwargs

    guard.hook(module.ThreadRunner, "run", lambda *_: True, rewrite=closing_afterwards)
