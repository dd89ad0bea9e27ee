"""Finds the device that a thread trains on, and follows its progress. Until CUDA is in use, none of it is hooked."""

from __future__ import annotations

import sys
from typing import Any

from unstall.capture.accelerators import Device, transfers
from unstall.capture.accelerators.cuda import CudaDevice, index_in_use
from unstall.capture.accelerators.cuda_hooks import CudaHooks
from unstall.capture.accelerators.progress import Progress
from unstall.capture.accelerators.untimed import UntimedDevice
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track

_SIMULATED = "unstall.capture.devices.simulated"
# A loop that has shown no device in this many steps is searched for one only this often.
SEARCH_EVERY = 64


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    finder = _Finder(recorder, guard, torch)
    recorder.hook_cuda = guard.guarded(finder.hook_cuda)
    recorder.on_checked_step.append(guard.guarded(finder.find))
    recorder.find_device_by_loss = guard.guarded(finder.find_by_loss)
    recorder.when_imported(_SIMULATED, guard, finder.hook_simulated)


class _Finder:
    def __init__(self, recorder: Recorder, guard: Guard, torch: Any) -> None:
        self._recorder, self._guard, self._torch = recorder, guard, torch
        self._hooks: CudaHooks | None = None
        self._untimed: UntimedDevice | None = None
        self._transfers = recorder.guard("transfers")
        self._transfers.is_tracing = guard.is_tracing

    def hook_cuda(self) -> CudaHooks | None:
        if not self._torch.cuda.is_initialized():
            return None
        if self._hooks is None:
            self._hooks = CudaHooks(self._recorder, self._torch)
            self._hooks.hook_graphs(self._guard)
            self._transfers.guarded(self._hooks.hook_transfers)(self._transfers)
        return self._hooks

    def hook_simulated(self, module: Any) -> None:
        def before(args: Arguments, copy: transfers.Copy | None) -> transfers.DeviceCall | None:
            track = self._recorder.local.track
            if track is not None and track.device is None:
                self._attach(track, args[0])
            return transfers.begin(self._recorder, copy)

        def before_copy(args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
            return before(args, transfers.simulated_copy(args, kwargs))

        self._transfers.hook(module.SimulatedDevice, "synchronize", lambda args, _: before(args, None), transfers.end)
        self._transfers.hook(module.SimulatedDevice, "copy", before_copy, transfers.end)

    def find(self, track: Track, model: Any) -> None:
        if track.device is not None:
            track.collect_device_events()
            return
        self._find_timed(track, model)
        if model is not None:
            self._look_at(track, next(model.parameters(), None))

    def find_by_loss(self, track: Track, losses: Any) -> None:
        if track.steps.count == 1:  # the first forward pass may have been the device's first use
            self._find_timed(track, None)
        self._look_at(track, next(iter(losses), None))

    def _look_at(self, track: Track, tensor: Any) -> None:
        session = self._recorder.session
        if track.device is None and track is session.training and isinstance(tensor, self._torch.Tensor):
            if self._untimed is None or self._untimed.session is not session:  # a forked child has its own
                self._untimed = UntimedDevice(session)
            with self._torch._C.DisableTorchFunction():
                self._untimed.saw(tensor)

    def _find_timed(self, track: Track, model: Any) -> None:
        simulated = sys.modules.get(_SIMULATED)
        if simulated is not None and simulated.device.is_used:
            self._attach(track, simulated.device)
            return
        step, cuda = track.steps.so_far, self._torch.cuda
        is_due = not SEARCH_EVERY <= step < track.searched_at + SEARCH_EVERY
        if is_due and (hooks := self.hook_cuda()) is not None and not hooks.is_capturing():
            track.searched_at = step
            if (index := index_in_use(cuda, model)) is not None:  # it may be initialised only to pin memory
                self._attach(track, CudaDevice(self._torch, index, hooks.is_capturing))

    def _attach(self, track: Track, device: Device) -> None:
        progress = Progress(device, track)
        track.device, track.device_spent = device, progress.spent
        track.collect_device_events = self._guard.guarded(progress.collect)
        track.add_observer(self._guard.guarded(progress.observe))
        self._recorder.session.totals.is_device_timed = True
        self._recorder.session.writer.note(device.note)
