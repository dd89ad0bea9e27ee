"""What we ask of a kind of device, answered through `torch.accelerator`. No call waits for the device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN

# Reading the time between two of its events waits for all queued work.
_WAITS_FOR_TIMES = ("mps",)


class Memory(NamedTuple):
    """In bytes, or UNKNOWN."""

    in_use: int
    reserved: int
    peak: int  # in use, since the job last reset it


class Backend:
    def __init__(self, torch: Any, name: str) -> None:
        self.torch, self.name = torch, name
        self.module: Any = getattr(torch, name, None)

    @property
    def is_initialized(self) -> bool:
        """False in a forked child too, which must not call the device."""
        return bool(getattr(self.module, "is_initialized", bool)())

    def can_time(self, index: int) -> bool:
        """Whether it has streams and events. Ask only of a device that holds a tensor."""
        if self.name in _WAITS_FOR_TIMES or not self._is_torchs_accelerator():
            return False
        try:
            with self.selected(index):
                stream, event = self.current_stream(index), self.new_event()
                event.record(stream)
                event.query(), stream.query()
        except (RuntimeError, AttributeError):
            return False
        return True

    def _is_torchs_accelerator(self) -> bool:
        accelerator = getattr(self.torch, "accelerator", None)  # from torch 2.6
        return accelerator is not None and getattr(accelerator.current_accelerator(), "type", None) == self.name

    def describe(self, index: int, number: int) -> facts.DeviceInfo:
        properties = getattr(self.module, "get_device_properties", lambda _: None)(index)
        model, uuid, memory = (getattr(properties, name, None) for name in ("name", "uuid", "total_memory"))
        return facts.DeviceInfo(self.name, index, model, uuid and str(uuid), memory, number=number)

    def new_event(self) -> Any:
        return self.torch.Event(self.name, enable_timing=True)

    def current_index(self) -> int:
        return int(self.torch.accelerator.current_device_index())

    def current_stream(self, index: int) -> Any:
        return self.torch.accelerator.current_stream(index)

    def current_stream_id(self, index: int) -> int:
        return int(self.torch._C._accelerator_getStream(index).stream_id)

    def selected(self, index: int) -> AbstractContextManager[object]:
        """Around any query of an event, which may else take memory for a context on the thread's current device."""
        selecting = getattr(self.module, "device", None) or self.torch.accelerator.device_index
        return selecting(index)  # type: ignore[no-any-return]

    def prepare_thread(self, index: int) -> None:
        """Called once on a thread of ours, before it calls the device."""

    def memory(self, index: int) -> Memory | None:
        """One call: `memory_allocated` and its like each flatten and sort all these statistics."""
        read = getattr(self.module, "memory_stats_as_nested_dict", None)
        try:
            statistics = (read or self.torch._C._accelerator_getDeviceStats)(index)
        except (RuntimeError, AttributeError):  # its allocator keeps none
            return None
        in_use, reserved = (statistics.get(name, {}).get("all", {}) for name in ("allocated_bytes", "reserved_bytes"))
        return Memory(in_use.get("current", UNKNOWN), reserved.get("current", UNKNOWN), in_use.get("peak", UNKNOWN))
