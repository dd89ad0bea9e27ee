"""Devices that run behind the host. The CPU needs no class: its work is done when the host's call returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from unstall.timeline import facts


class Memory(NamedTuple):
    """In bytes, or UNKNOWN."""

    in_use: int
    reserved: int
    peak: int  # in use, since the job last reset it


class Accelerator(Protocol):
    """A kind of device. Each is made from `(recorder, guard, torch)`, and is listed in hooks/profiling/device.py."""

    def hook(self) -> bool:
        """Say whether this process uses it. The first time that it does, hook its copies and waits."""

    def is_capturing(self) -> bool:
        """Whether a graph is being captured, which any event or wait of ours would break."""

    def find(self, model: Any, /) -> Device | None:
        """The device that this thread trains on, if it is of this kind. `model` may be None."""


class Device(Protocol):
    """No method waits for the device. An event is read once, by `finished_at` or by `intervals`."""

    note: facts.DeviceInfo

    def follow_current_stream(self) -> None:
        """Called where the model runs. Events go to this stream until the next call."""

    def is_on_followed_stream(self) -> bool: ...

    def record(self) -> Any | None:
        """Put an event behind all work queued so far. None if that is not allowed just now."""

    def finished_at(self, event: Any) -> int | None:
        """When the device reached the event, on the host's monotonic clock; None if it has not yet."""

    def intervals(self, events: Sequence[Any]) -> list[int] | None:
        """The nanoseconds from each event to the next; None until the device has reached them all."""

    def memory(self) -> Memory | None:
        """None if it has no memory of its own."""
