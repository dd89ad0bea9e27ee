"""Finds the device that a thread trains on, and follows its progress. Until CUDA is in use, none of it is hooked."""

from __future__ import annotations

import sys
from typing import Any

from unstall.capture.devices import Device, traffic
from unstall.capture.devices.cuda import CudaDevice, index_in_use
from unstall.capture.devices.cuda_hooks import CudaHooks
from unstall.capture.devices.progress import Progress
from unstall.capture.devices.untimed import UntimedDevice
from unstall.capture.guard import Arguments, Keywords, Probe
from unstall.capture.recorder import Recorder
from unstall.capture.track import Track

_SIMULATED = "unstall.capture.devices.simulated"
# A loop that has shown no device in this many steps is searched for one only this often.
SEARCH_EVERY = 64


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    finder = _Finder(recorder, probe, torch)
    recorder.hook_cuda = probe.guarded(finder.hook_cuda)
    recorder.find_device = probe.guarded(finder.find)
    recorder.find_device_by_loss = probe.guarded(finder.find_by_loss)
    recorder.when_imported(_SIMULATED, probe, finder.hook_simulated)


class _Finder:
    def __init__(self, recorder: Recorder, probe: Probe, torch: Any) -> None:
        self._recorder, self._probe, self._torch = recorder, probe, torch
        self._hooks: CudaHooks | None = None
        self._untimed: UntimedDevice | None = None
        self._traffic = recorder.probe("transfers")
        self._traffic.is_tracing = probe.is_tracing

    def hook_cuda(self) -> CudaHooks | None:
        if not self._torch.cuda.is_initialized():
            return None
        if self._hooks is None:
            self._hooks = CudaHooks(self._recorder, self._torch)
            self._hooks.hook_graphs(self._probe)
            self._traffic.guarded(self._hooks.hook_traffic)(self._traffic)
        return self._hooks

    def hook_simulated(self, module: Any) -> None:
        def before(args: Arguments, copy: traffic.Copy | None) -> traffic.Crossing | None:
            track = self._recorder.local.track
            if track is not None and track.device is None:
                self._attach(track, args[0])
            return traffic.begin(self._recorder, copy)

        def before_copy(args: Arguments, kwargs: Keywords) -> traffic.Crossing | None:
            return before(args, traffic.simulated_copy(args, kwargs))

        self._traffic.hook(module.SimulatedDevice, "synchronize", lambda args, _: before(args, None), traffic.end)
        self._traffic.hook(module.SimulatedDevice, "copy", before_copy, traffic.end)

    def find(self, track: Track, model: Any) -> None:
        self._find_timed(track, model)
        if model is not None:
            self._look_at(track, next(model.parameters(), None))

    def find_by_loss(self, track: Track, losses: Any) -> None:
        if track.steps.count == 1:  # the first forward pass may have been the device's first use
            self._find_timed(track, None)
        self._look_at(track, next(iter(losses), None))

    def _look_at(self, track: Track, tensor: Any) -> None:
        session = self._recorder.session
        if track.device is None and track is session.trainer and isinstance(tensor, self._torch.Tensor):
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
        track.collect_device_events = self._probe.guarded(progress.collect)
        track.add_observer(self._probe.guarded(progress.observe))
        self._recorder.session.totals.is_device_timed = True
        self._recorder.session.writer.note(device.note)
