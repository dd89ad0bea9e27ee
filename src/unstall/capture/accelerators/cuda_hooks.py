"""Finds a CUDA device, and hooks its copies, waits and graphs. Until CUDA is in use, none of it is hooked."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from unstall.capture.accelerators import Device, transfers
from unstall.capture.accelerators.cuda import CudaDevice, index_in_use
from unstall.capture.accelerators.tensor_methods import TensorMethod, hook_tensor_methods
from unstall.capture.hooking.guard import Arguments, Before, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import site_of
from unstall.capture.state.track import Track
from unstall.timeline.codes import Activity

# On a CUDA tensor, each of these returns only when the device has caught up.
READS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__repr__", "nonzero", "masked_select")
# A loop that has shown no device in this many steps is searched for one only this often.
SEARCH_EVERY = 64


class CudaHooks:
    def __init__(self, recorder: Recorder, guard: Guard, torch: Any) -> None:
        self._recorder, self._guard = recorder, guard
        self._is_hooked = False
        self._torch = torch
        self._plain = torch.Tensor, torch.nn.Parameter
        self._captures: set[int] = set()
        self._is_stream_capturing: Callable[[], bool] = bool

    def hook(self) -> bool:
        if not self._torch.cuda.is_initialized():  # also in a forked child, which must not call CUDA
            return False
        if not self._is_hooked:
            self._is_hooked, self._is_stream_capturing = True, self._torch.cuda.is_current_stream_capturing
            self._hook_graphs(self._guard)
            guard = self._recorder.guard("transfers")
            guard.guarded(self._hook_transfers)(guard)
        return True

    def find(self, model: Any) -> Device | None:
        track = self._recorder.track()
        if SEARCH_EVERY <= track.steps.so_far < track.searched_at + SEARCH_EVERY:
            return None
        if not self.hook() or self.is_capturing():
            return None
        track.searched_at = track.steps.so_far
        index = index_in_use(self._torch.cuda, model)  # it may be initialised only to pin memory
        return None if index is None else CudaDevice(self._torch, index, self.is_capturing)

    def is_capturing(self) -> bool:
        """CUDA tells only of this thread's stream, and a capture on any other is broken just as easily."""
        return bool(self._captures) or self._is_stream_capturing()

    def _hook_graphs(self, guard: Guard) -> None:
        def before_capture(args: Arguments, _: Keywords) -> int:
            self._captures.add(id(args[0]))
            return id(args[0])

        def after_begin(graph: int, _result: object, error: BaseException | None) -> None:
            if error is not None:
                self._captures.discard(graph)

        graph = self._torch.cuda.CUDAGraph
        guard.hook(graph, "capture_begin", before_capture, after_begin)
        guard.hook(graph, "capture_end", lambda args, _: id(args[0]), lambda key, *_: self._captures.discard(key))
        guard.mark(graph, "replay", self._begin_replay)

    def _hook_transfers(self, guard: Guard) -> None:
        torch = self._torch
        befores: dict[str, Before] = dict.fromkeys(READS, self._before_sync)
        befores.update(cpu=self._before_sync, cuda=self._before_cuda, to=self._before_to, copy_=self._before_copy)
        methods = {}
        for name, before in befores.items():
            original = getattr(torch.Tensor, name)
            hooked = guard.around(original, before, transfers.end)
            methods[name] = TensorMethod(original, hooked, self._plain, only_on_cuda=before == self._before_sync)
        hook_tensor_methods(self._recorder, guard, torch.Tensor, methods)
        for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
            guard.hook(owner, "synchronize", self._before_sync, transfers.end)
        if hasattr(torch, "accelerator"):
            guard.hook(torch.accelerator, "synchronize", self._before_sync, transfers.end)

    def _begin_replay(self, track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        """A graph that the loop replays itself is its model."""
        track = track or self._recorder.track()
        if track.activity != Activity.OTHER:
            return None
        if track.steps.model_called(site_of(sys._getframe(2)), evaluating=False):
            self._recorder.begin_step(track, evaluating=False)
        track.steps.update_ended()  # unseen, but the same graph again is another step
        return Activity.COMPILED

    def _before_sync(self, _args: Arguments, _kwargs: Keywords) -> transfers.DeviceCall | None:
        return None if self.is_capturing() else transfers.begin(self._recorder)

    def _before_cuda(self, args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
        return self._begin_copy(args[0], True, args, kwargs)

    def _before_to(self, args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
        target: Any = args[1] if len(args) > 1 else kwargs.get("device")
        kind = type(target)
        if kind is self._torch.device:
            name = target.type
        elif kind is str or kind is int:
            name = target.partition(":")[0] if kind is str else "cuda"
        elif kind in self._plain:
            name = "cuda" if target.is_cuda else target.device.type
        else:
            return None  # only the type changes
        return self._begin_copy(args[0], name == "cuda", args, kwargs) if name in ("cuda", "cpu") else None

    def _before_copy(self, args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
        source = args[1] if len(args) > 1 else kwargs.get("other")
        return self._begin_copy(source, args[0].is_cuda, args, kwargs) if type(source) in self._plain else None

    def _begin_copy(self, source: Any, to_cuda: bool, args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
        if source.is_cuda == to_cuda or self.is_capturing():
            return None
        non_blocking = bool(kwargs.get("non_blocking", next((arg for arg in args if type(arg) is bool), False)))
        if not to_cuda:
            return None if non_blocking else transfers.begin(self._recorder)
        if not source.is_cpu or source.layout != self._torch.strided or source.is_nested:
            return None
        return transfers.begin(self._recorder, transfers.Copy(source.nbytes, source.is_pinned(), non_blocking))
