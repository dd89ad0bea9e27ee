"""Finds the simulated device, and hooks its copies and waits, once a script has imported it."""

from __future__ import annotations

from typing import Any

from unstall.capture.accelerators import Device, transfers
from unstall.capture.accelerators.progress import follow
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder


class SimulatedHooks:
    def __init__(self, recorder: Recorder, guard: Guard, _torch: Any) -> None:
        self._recorder, self._guard = recorder, guard
        self._device: Any = None
        recorder.when_imported("unstall.capture.devices.simulated", guard, self._hook_module)

    def hook(self) -> bool:
        return self._device is not None  # its import has put the hooks in

    def is_capturing(self) -> bool:
        return False

    def find(self, _model: Any, /) -> Device | None:
        return self._device if self._device is not None and self._device.is_used else None

    def _hook_module(self, module: Any) -> None:
        self._device, guard = module.device, self._recorder.guard("transfers")
        guard.hook(module.SimulatedDevice, "synchronize", lambda args, _: self._begin(args[0]), transfers.end)
        guard.hook(module.SimulatedDevice, "copy", self._before_copy, transfers.end)

    def _before_copy(self, args: Arguments, kwargs: Keywords) -> transfers.DeviceCall | None:
        nbytes = args[1] if len(args) > 1 else kwargs["nbytes"]
        copy = transfers.Copy(int(nbytes), bool(kwargs.get("pinned")), bool(kwargs.get("non_blocking")))
        return self._begin(args[0], copy)

    def _begin(self, device: Device, copy: transfers.Copy | None = None) -> transfers.DeviceCall | None:
        track = self._recorder.local.track
        if track is not None and track.device is None:
            follow(device, track, self._recorder.session, self._guard)
        return transfers.begin(self._recorder, copy)
