"""The training process's side of a DataLoader: iter(), each next(), the sampler and the teardown."""

from __future__ import annotations

import functools
import os
import weakref
from time import monotonic_ns
from typing import Any, Protocol

from unstall.capture.hooking.guard import After, Arguments, Function, Guard, Keywords
from unstall.capture.hooking.patching import Make, hide_from_warnings, takes_exactly
from unstall.capture.loaders.calls import Epoch, LoaderCall, recording_next
from unstall.capture.loaders.registry import LoaderRegistry
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import PerThread, Track
from unstall.store.tables import EPOCH_WORKERS, TEARDOWNS
from unstall.timeline.codes import UNKNOWN, Activity, Stage


class LoaderListener(Protocol):
    """Is told of each `iter()`. What `before_iter` returns is passed to `after_iter`."""

    def before_iter(self, args: Arguments, kwargs: Keywords, /) -> object: ...

    def after_iter(self, token: Any, iterator: Any, error: BaseException | None, /) -> None: ...


def hook_dataloader(guard: Guard, torch: Any, created: After, listener: LoaderListener, hooking_next: Make) -> None:
    """It needs no recorder, since `bench` and `tune` must find a loader without slowing it."""
    loaders = torch.utils.data.dataloader
    guard.on_removal(hide_from_warnings(loaders))
    guard.hook(loaders.DataLoader, "__init__", lambda args, _: args[0], created)
    guard.hook(loaders.DataLoader, "__iter__", listener.before_iter, listener.after_iter)
    guard.wrap(loaders._BaseDataLoaderIter, "__next__", hooking_next)


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    hooks = _Hooks(recorder, LoaderRegistry(recorder, torch))

    def hooking_next(original: Function) -> Function:
        return recording_next(recorder, guard, original, hooks.epochs, hooks.before_next, hooks.at_end)

    loaders = torch.utils.data.dataloader
    base, parallel = loaders._BaseDataLoaderIter, loaders._MultiProcessingDataLoaderIter
    hook_dataloader(guard, torch, hooks.registry.created, hooks, hooking_next)
    for name in ("__init__", "_reset", "_next_index"):
        guard.wrap(base, name, functools.partial(_timing_sampler, recorder.local, guard))
    guard.hook(parallel, "_process_data", hooks.on_delivery)
    guard.hook(parallel, "_shutdown_workers", hooks.before_teardown, hooks.after_teardown)
    recorder.has_live_workers, recorder.loader_hooks = hooks.has_live_workers, hooks


class _Hooks:
    def __init__(self, recorder: Recorder, registry: LoaderRegistry) -> None:
        self.registry = registry
        self._recorder = recorder
        self._local = recorder.local
        self.epochs: dict[int, Epoch] = {}  # by the iterator's id
        self._with_workers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # to the owner's pid

    def has_live_workers(self) -> bool:
        return any(pid == os.getpid() and not iterator._shutdown for iterator, pid in self._with_workers.items())

    def before_iter(self, args: Arguments, _: Keywords) -> LoaderCall:
        self.registry.prepare(args[0])
        return LoaderCall(self._recorder.track(), Activity.ITER, args[0], Epoch(self._recorder))

    def after_iter(self, call: LoaderCall, iterator: Any, error: BaseException | None) -> None:
        try:
            if error is None:
                number = self.registry.number(call.subject)
                self._begin_epoch(call.track, call.epoch, iterator, number, call.start)
        finally:
            call.end()

    def _begin_epoch(self, track: Track, epoch: Epoch, iterator: Any, loader: int, start: int) -> None:
        key = id(iterator)
        previous = self.epochs.get(key)
        if previous is None:
            weakref.finalize(iterator, self._forget, key).atexit = False
        else:
            previous.finished, epoch.generation = True, previous.generation + 1
        self.epochs[key] = epoch
        workers = getattr(iterator, "_workers", ())
        for index, worker in enumerate(workers):
            track.stream.add(EPOCH_WORKERS, epoch.id, index, worker.pid or 0)
        if workers:
            self._with_workers[iterator] = os.getpid()
        epoch.write(self._recorder, loader, start, len(workers))

    def _forget(self, key: int) -> None:
        self.epochs.pop(key).finished = True

    def before_next(self, iterator: Any) -> Epoch:
        epoch = self.epochs.get(id(iterator))
        if epoch is None:  # made before recording began, or by a loader with its own __iter__
            track, epoch = self._recorder.track(), Epoch(self._recorder)
            self._begin_epoch(track, epoch, iterator, self.registry.number_by_dataset(iterator), monotonic_ns())
        self.registry.look_for_changes(epoch.loader, iterator)
        return epoch

    def at_end(self, epoch: Epoch, iterator: Any) -> None:
        self.registry.look_for_changes(epoch.loader, iterator, is_over=True)

    def on_delivery(self, args: Arguments, _: Keywords) -> None:
        track = self._local.track
        if track is not None and track.epoch is not None:
            track.epoch.worker = args[2] if len(args) > 2 else _delivering_worker(args[0], track.epoch)

    def before_teardown(self, args: Arguments, _: Keywords) -> LoaderCall | None:
        iterator, track = args[0], self._local.track
        epoch = self.epochs.get(id(iterator))
        if track is None or epoch is None or getattr(iterator, "_shutdown", True):
            return None
        return LoaderCall(track, Activity.TEARDOWN, None, epoch)

    def after_teardown(self, call: LoaderCall, _result: object, _error: object) -> None:
        call.track.stream.add(TEARDOWNS, call.epoch.id, call.start, call.end())


def _timing_sampler(local: PerThread, guard: Guard, original: Function) -> Function:
    """Nothing in it can fail, so it needs no guard but to be turned off."""
    is_tracing, sampler = guard.is_tracing, Stage.SAMPLER

    def hooked(iterator: Any, call: Function = original) -> Any:
        track = None if guard.is_wary and (is_tracing() or not guard.on) else local.track
        if track is None or (epoch := track.epoch) is None or (stage := track.stage) == sampler:
            return call(iterator)
        start, track.stage = monotonic_ns(), sampler
        try:
            return call(iterator)
        finally:
            track.stage = stage
            epoch.sampler += monotonic_ns() - start

    def with_arguments(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return hooked(iterator, lambda own: original(own, *args, **kwargs))

    return hooked if takes_exactly(original, 1) else with_arguments


def _delivering_worker(iterator: Any, epoch: Epoch) -> int:
    """Before torch 2.7 the worker is not passed. A map-style loader hands tasks to the workers in turn."""
    # The task being delivered is no longer listed, but was at the delivery before.
    dispatched, epoch.dispatched = epoch.dispatched, {task: info[0] for task, info in iterator._task_info.items()}
    if iterator._rcvd_idx in dispatched:
        return dispatched[iterator._rcvd_idx]
    is_in_turn = iterator._dataset_kind == 0 or iterator._rcvd_idx == 0 or all(iterator._workers_status)
    return int(iterator._rcvd_idx % iterator._num_workers) if is_in_turn else UNKNOWN
