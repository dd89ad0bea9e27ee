"""Hooks the calls that copy to a device, and those in which the host waits for it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from types import FunctionType
from typing import Any, NamedTuple

from unstall.capture.accelerators.backend import Backend
from unstall.capture.accelerators.tensor_methods import TensorMethod, hook_tensor_methods
from unstall.capture.hooking.guard import Arguments, Before, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store.tables import SYNCS, TRANSFERS
from unstall.timeline.codes import LOADING, Activity

# On a device's tensor, each of these returns only when the device has caught up.
READS = (
    *("item", "tolist", "cpu", "nonzero", "masked_select"),
    *("__bool__", "__float__", "__int__", "__index__", "__repr__"),
)
# A smaller copy that does not block takes less time than the events around it would.
_SMALLEST_TIMED_BYTES = 64 * 1024
_PART_OF_A_WAIT = LOADING | {Activity.CHECKPOINT, Activity.COMPILE}
_NOT_THE_JOBS = frozenset({Activity.SYNC, Activity.TRANSFER, Activity.PROFILER})


class _Copy(NamedTuple):
    nbytes: int
    pinned: bool
    non_blocking: bool


class _Call(NamedTuple):
    session: Session
    track: Track | None
    outer: int | None  # None if it left no mark
    copy: _Copy | None  # None for a sync
    stack: int
    on_model_stream: bool
    start: int


class TransferHooks:
    def __init__(self, recorder: Recorder, backend: Backend, is_capturing: Callable[[], bool]) -> None:
        self._recorder, self._backend, self._is_capturing = recorder, backend, is_capturing
        self._torch = backend.torch
        self._plain = self._torch.Tensor, self._torch.nn.Parameter

    def hook(self, guard: Guard) -> None:
        torch, module = self._torch, self._backend.module
        befores: dict[str, Before] = dict.fromkeys(READS, self._before_sync)
        befores.update({"to": self._before_to, "copy_": self._before_copy})
        if not isinstance(getattr(torch.Tensor, self._backend.name, None), FunctionType):  # a plug-in's calls `to`
            befores[self._backend.name] = self._before_move
        methods = {}
        for name, before in befores.items():
            if (original := getattr(torch.Tensor, name, None)) is not None:
                hooked = guard.around(original, before, _end)
                hooked = hooked if name in READS or name == "copy_" else self._recorder.around_copies(hooked)
                methods[name] = TensorMethod(original, hooked, self._plain, only_on_a_device=name in READS)
        hook_tensor_methods(self._recorder, guard, torch.Tensor, methods)
        classes = (getattr(module, name, None) for name in ("Stream", "Event"))
        in_python = (each for each in classes if each not in (torch.Stream, torch.Event))
        for owner in (module, getattr(torch, "accelerator", None), *in_python):
            if hasattr(owner, "synchronize"):
                guard.hook(owner, "synchronize", self._before_sync, _end)

    def _before_sync(self, _args: Arguments, _kwargs: Keywords) -> _Call | None:
        return self._begin()

    def _before_move(self, args: Arguments, kwargs: Keywords) -> _Call | None:
        return self._begin_copy(args[0], False, args, kwargs)

    def _before_to(self, args: Arguments, kwargs: Keywords) -> _Call | None:
        target: Any = args[1] if len(args) > 1 else kwargs.get("device")
        kind = type(target)
        if kind is self._torch.device:
            name = target.type
        elif kind is str or kind is int:
            name = target.partition(":")[0] if kind is str else self._backend.name
        elif kind in self._plain:
            name = target.device.type
        else:
            return None  # only the type changes
        return self._begin_copy(args[0], name == "cpu", args, kwargs) if name in (self._backend.name, "cpu") else None

    def _before_copy(self, args: Arguments, kwargs: Keywords) -> _Call | None:
        source: Any = args[1] if len(args) > 1 else kwargs.get("other")
        if type(source) not in self._plain or args[0].is_meta:
            return None
        return self._begin_copy(source, args[0].is_cpu, args, kwargs)

    def _begin_copy(self, source: Any, to_host: bool, args: Arguments, kwargs: Keywords) -> _Call | None:
        if source.is_cpu == to_host:
            return None
        non_blocking = bool(kwargs["non_blocking"] if "non_blocking" in kwargs else any(arg is True for arg in args))
        if to_host:
            return None if non_blocking else self._begin()
        if source.layout != self._torch.strided or source.is_nested or self._is_capturing():
            return None
        return self._begin(_Copy(source.nbytes, source.is_pinned(), non_blocking))

    def _begin(self, copy: _Copy | None = None) -> _Call | None:
        session, track = self._recorder.open_session, self._recorder.working_track()
        if session is None or session.is_worker or (track is not None and track.activity in _NOT_THE_JOBS):
            return None
        if self._is_capturing():
            return None
        stack = session.stacks.at_call_site(sys._getframe(1))
        on_model_stream = copy is not None and track is not None and track.is_on_model_stream(Activity.TRANSFER)
        outer = None
        is_trifling = copy is not None and copy.non_blocking and copy.nbytes < _SMALLEST_TIMED_BYTES
        if track is not None and track.activity not in _PART_OF_A_WAIT and not is_trifling:
            outer = track.enter(Activity.SYNC if copy is None else Activity.TRANSFER)
        return _Call(session, track, outer, copy, stack, on_model_stream, monotonic_ns())


def _end(call: _Call, _result: object, error: BaseException | None) -> None:
    session, track, outer, copy, stack, on_model_stream, start = call
    now = monotonic_ns()
    if track is not None and outer is not None:
        track.switch(outer)
    if error is not None:
        return
    stream = track.stream if track is not None else session.writer.stream(threading.get_native_id())
    if copy is None:
        stream.add(SYNCS, start, now, stack)
        session.totals.add(sync_points=1)
    else:
        stream.add(TRANSFERS, start, now, stack, *copy, on_model_stream)
        # The host's time in a copy is mostly a wait for earlier work, so the device's is taken where it is known.
        is_timed_by_events = on_model_stream and outer is not None and track is not None and track.device is not None
        session.totals.add(copy_ns=0 if is_timed_by_events else now - start, bytes_to_device=copy.nbytes)
