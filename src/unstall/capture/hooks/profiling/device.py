"""Finds the device that a thread trains on, and follows its progress."""

from __future__ import annotations

from typing import Any

from unstall.capture.accelerators import Accelerator
from unstall.capture.accelerators.cuda_hooks import CudaHooks
from unstall.capture.accelerators.progress import follow
from unstall.capture.accelerators.simulated_hooks import SimulatedHooks
from unstall.capture.accelerators.untimed import UntimedDevice
from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track

ACCELERATORS = (SimulatedHooks, CudaHooks)  # the first to find a device has it


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    recorder.guard("transfers").is_tracing = guard.is_tracing
    finder = _Finder(recorder, guard, torch)
    recorder.hook_accelerators = guard.guarded(finder.hook)
    recorder.is_capturing = guard.guarded(finder.is_capturing)
    recorder.on_checked_step.append(guard.guarded(finder.find))
    recorder.find_device_by_loss = guard.guarded(finder.find_by_loss)


class _Finder:
    def __init__(self, recorder: Recorder, guard: Guard, torch: Any) -> None:
        self._recorder, self._guard, self._torch = recorder, guard, torch
        self._accelerators: list[Accelerator] = [kind(recorder, guard, torch) for kind in ACCELERATORS]
        self._untimed: UntimedDevice | None = None

    def hook(self) -> None:
        for accelerator in self._accelerators:
            accelerator.hook()

    def is_capturing(self) -> bool:
        return any(accelerator.hook() and accelerator.is_capturing() for accelerator in self._accelerators)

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
        for accelerator in self._accelerators:
            if (device := accelerator.find(model)) is not None:
                follow(device, track, self._recorder.session, self._guard)
                return
