"""The trainer's side of a DataLoader: iter(), each next(), the sampler and the teardown."""

from __future__ import annotations

import os
import weakref
from time import monotonic_ns
from typing import Any, Protocol

from unstall.capture import quick_pulls
from unstall.capture.hooking.guard import After, Arguments, Guard, Keywords
from unstall.capture.loaders.calls import Epoch, LoaderCall, begin_next, end_next
from unstall.capture.loaders.registry import LoaderRegistry
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track
from unstall.store.tables import EPOCH_WORKERS, TEARDOWNS
from unstall.timeline.codes import UNKNOWN, Activity, Stage


class LoaderListener(Protocol):
    """Is told of each `iter()` and `next()`. What a `before` method returns is passed to its `after` method."""

    def before_iter(self, args: Arguments, kwargs: Keywords, /) -> object: ...

    def after_iter(self, token: Any, iterator: Any, error: BaseException | None, /) -> None: ...

    def before_next(self, args: Arguments, kwargs: Keywords, /) -> object: ...

    def after_next(self, token: Any, batch: Any, error: BaseException | None, /) -> None: ...


def hook_dataloader(guard: Guard, torch: Any, created: After, listener: LoaderListener) -> None:
    """It needs no recorder, since `bench` and `tune` must find a loader without slowing it."""
    loaders = torch.utils.data.dataloader
    guard.hook(loaders.DataLoader, "__init__", lambda args, _: args[0], created)
    guard.hook(loaders.DataLoader, "__iter__", listener.before_iter, listener.after_iter)
    guard.hook(loaders._BaseDataLoaderIter, "__next__", listener.before_next, listener.after_next)


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    hooks = _Hooks(recorder, LoaderRegistry(recorder, torch))
    loaders = torch.utils.data.dataloader
    base, parallel = loaders._BaseDataLoaderIter, loaders._MultiProcessingDataLoaderIter
    hook_dataloader(guard, torch, hooks.registry.created, hooks)
    for name in ("__init__", "_reset", "_next_index"):
        guard.hook(base, name, hooks.before_sampler, hooks.after_sampler)
    guard.hook(parallel, "_process_data", hooks.on_delivery)
    guard.hook(parallel, "_shutdown_workers", hooks.before_teardown, hooks.after_teardown)
    quick_pulls.install(recorder, guard, base, hooks.epochs)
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
                self._begin_epoch(call.track, call.epoch, iterator, number, call.start, call.sampler)
        finally:
            call.end()

    def _begin_epoch(self, track: Track, epoch: Epoch, iterator: Any, loader: int, start: int, sampler: int) -> None:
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
        epoch.write(self._recorder, loader, start, len(workers), sampler)

    def _forget(self, key: int) -> None:
        self.epochs.pop(key).finished = True

    def before_next(self, args: Arguments, _: Keywords) -> LoaderCall:
        iterator = args[0]
        epoch = self.epochs.get(id(iterator))
        if epoch is None:  # made before recording began, or by a loader with its own __iter__
            track, epoch = self._recorder.track(), Epoch(self._recorder)
            self._begin_epoch(track, epoch, iterator, self.registry.number_by_dataset(iterator), monotonic_ns(), 0)
        self.registry.look_for_changes(epoch.loader, iterator)
        call = begin_next(self._recorder, epoch)
        call.subject = iterator
        return call

    def after_next(self, call: LoaderCall, batch: object, error: BaseException | None) -> None:
        end_next(call, batch, error)
        if type(error) is StopIteration:
            self.registry.look_for_changes(call.epoch.loader, call.subject, is_over=True)

    def before_sampler(self, _args: Arguments, _kwargs: Keywords) -> tuple[Track, int, int] | None:
        track = self._local.track
        if track is None or track.loader_call is None or track.stage == Stage.SAMPLER:
            return None
        stage, track.stage = track.stage, Stage.SAMPLER
        return track, stage, monotonic_ns()

    def after_sampler(self, token: tuple[Track, int, int], _result: object, _error: object) -> None:
        track, stage, start = token
        track.stage = stage
        track.loader_call.sampler += monotonic_ns() - start

    def on_delivery(self, args: Arguments, _: Keywords) -> None:
        track = self._local.track
        if track is not None and track.loader_call is not None:
            track.loader_call.worker = (
                args[2] if len(args) > 2 else _delivering_worker(args[0], track.loader_call.epoch)
            )

    def before_teardown(self, args: Arguments, _: Keywords) -> LoaderCall | None:
        iterator, track = args[0], self._local.track
        epoch = self.epochs.get(id(iterator))
        if track is None or epoch is None or getattr(iterator, "_shutdown", True):
            return None
        return LoaderCall(track, Activity.TEARDOWN, None, epoch)

    def after_teardown(self, call: LoaderCall, _result: object, _error: object) -> None:
        call.track.stream.add(TEARDOWNS, call.epoch.id, call.start, call.end())


def _delivering_worker(iterator: Any, epoch: Epoch) -> int:
    """Before torch 2.7 the worker is not passed. A map-style loader deals batches round the workers in turn."""
    # The task being delivered is no longer listed, but was at the delivery before.
    dispatched, epoch.dispatched = epoch.dispatched, {task: info[0] for task, info in iterator._task_info.items()}
    if iterator._rcvd_idx in dispatched:
        return dispatched[iterator._rcvd_idx]
    is_in_turn = iterator._dataset_kind == 0 or iterator._rcvd_idx == 0 or all(iterator._workers_status)
    return int(iterator._rcvd_idx % iterator._num_workers) if is_in_turn else UNKNOWN
