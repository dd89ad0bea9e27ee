"""A CUDA device, timed by pooled events. Nothing here synchronises, or calls CUDA while a graph is captured."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators import Memory
from unstall.timeline import facts
from unstall.timeline.codes import UNKNOWN

# More than the host's and the device's clocks drift apart.
MAX_DRIFT = 2e-4
_NS_IN_MS = 1e6
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class HostClock:
    """Puts the device's instants on the host's clock, from what is known of each event without waiting for it.

    An event ends after it was recorded and after it was last seen pending, and before it was seen done. One recorded
    on an idle stream ends at once, so the highest lower bound is the true offset. It leaks, to follow drift downwards.
    """

    def __init__(self) -> None:
        self._offset = -float("inf")
        self._latest = 0.0

    def place(self, device_ns: float, not_before: int, not_after: int) -> int:
        leak = MAX_DRIFT * max(0, device_ns - self._latest)
        self._latest = max(self._latest, device_ns)
        self._offset = min(max(self._offset - leak, not_before - device_ns), not_after - device_ns)
        return round(device_ns + self._offset)


class _Event:
    __slots__ = ("handle", "not_before", "pid")

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.not_before = 0
        self.pid = os.getpid()

    # The defaults are still there when the interpreter, on its way out, has cleared this module.
    def __del__(self, getpid: Callable[[], int] = os.getpid, keep: Callable[[Any], None] = _keep_for_ever) -> None:
        """A forked child must not destroy its parent's event: that calls CUDA, which aborts the process."""
        if getpid() != self.pid:
            keep(self.handle)


class CudaDevice:
    def __init__(self, torch: Any, index: int, is_capturing: Callable[[], bool]) -> None:
        cuda = torch.cuda
        properties = cuda.get_device_properties(index)
        uuid = getattr(properties, "uuid", None)
        self.note = facts.DeviceInfo("cuda", index, properties.name, uuid and str(uuid), int(properties.total_memory))
        self._cuda = cuda
        self._index = index
        self._is_capturing = is_capturing
        self._stream = cuda.default_stream(index)
        # Fetch a Stream takes as long as launching a kernel, so one is made only when this changes.
        self._current_handle = getattr(torch._C, "_cuda_getCurrentRawStream", self._handle_by_stream)
        self._handle = self._stream.cuda_stream
        self._free: list[_Event] = []
        self._clock = HostClock()
        # Each event is measured from the one read before it: elapsed_time has only single precision.
        self._anchor: _Event | None = None
        self._anchor_ns = 0.0

    def follow_current_stream(self) -> None:
        if self._current_handle(self._index) != self._handle and not self._is_capturing():
            self._stream = self._cuda.current_stream(self._index)
            self._handle = self._stream.cuda_stream

    def is_on_followed_stream(self) -> bool:
        return bool(self._current_handle(self._index) == self._handle)

    def record(self) -> _Event | None:
        if self._is_capturing():
            return None
        event = self._free.pop() if self._free else _Event(self._cuda.Event(enable_timing=True))
        event.not_before = monotonic_ns()
        event.handle.record(self._stream)
        return event

    def finished_at(self, event: _Event) -> int | None:
        if not self._is_done(event):
            return None
        if self._anchor is not None:
            self._anchor_ns += self._anchor.handle.elapsed_time(event.handle) * _NS_IN_MS
            self._free.append(self._anchor)
        self._anchor = event
        return self._clock.place(self._anchor_ns, event.not_before, monotonic_ns())

    def intervals(self, events: Sequence[_Event]) -> list[int] | None:
        if not all(map(self._is_done, reversed(events))):
            return None
        elapsed = [round(a.handle.elapsed_time(b.handle) * _NS_IN_MS) for a, b in itertools.pairwise(events)]
        self._free += events
        return elapsed

    def memory(self) -> Memory:
        return _memory(self._cuda, self._index)

    def _handle_by_stream(self, index: int) -> int:
        return int(self._cuda.current_stream(index).cuda_stream)

    def _is_done(self, event: _Event) -> bool:
        if self._is_capturing():
            return False
        asked = monotonic_ns()
        if event.handle.query():
            return True
        event.not_before = asked
        return False


def index_in_use(cuda: Any, model: Any) -> int | None:
    """The current device need not be the job's, and an event on it would take memory for a context there."""
    parameter = next(model.parameters(), None) if model is not None else None
    if parameter is not None and parameter.is_cuda:
        return int(parameter.get_device())
    in_use = [_memory(cuda, index).in_use for index in range(cuda.device_count())]
    index = cuda.current_device() if in_use[cuda.current_device()] > 0 else in_use.index(max(in_use))
    return index if in_use[index] > 0 else None


def _memory(cuda: Any, index: int) -> Memory:
    """One call: `memory_allocated` and its like each flatten and sort all these statistics."""
    statistics = cuda.memory_stats_as_nested_dict(index)
    in_use, reserved = (statistics.get(name, {}).get("all", {}) for name in ("allocated_bytes", "reserved_bytes"))
    return Memory(in_use.get("current", UNKNOWN), reserved.get("current", UNKNOWN), in_use.get("peak", UNKNOWN))
