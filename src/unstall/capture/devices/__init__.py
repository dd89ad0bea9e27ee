"""Devices that run behind the host. The CPU needs no class: its work is done when the host's call returns."""

from __future__ import annotations

import sys
from typing import Protocol


class Device(Protocol):
    name: str

    def record(self) -> object | None:
        """Put an event behind all work queued so far, without waiting. None if that is not allowed just now."""

    def finished_at(self, event: object) -> int | None:
        """When the device reached the event, on the host's monotonic clock; None if it has not yet."""


def device_in_use() -> Device | None:
    simulated = sys.modules.get(f"{__name__}.simulated")
    if simulated is not None and simulated.device.is_used:
        return simulated.device  # type: ignore[no-any-return]
    return None
