"""One device: the streams that the job computes on, and pooled events that tell how far it has got."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators.backend import Backend, Memory

# More than the host's and the device's clocks drift apart.
MAX_DRIFT = 2e-4
MOST_STREAMS = 16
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


class Event:
    __slots__ = ("handle", "not_before", "pid")

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.not_before = 0
        self.pid = os.getpid()

    # The defaults are still there when the interpreter, on its way out, has cleared this module.
    def __del__(self, getpid: Callable[[], int] = os.getpid, keep: Callable[[Any], None] = _keep_for_ever) -> None:
        """A forked child must not destroy its parent's event: that calls the device, which aborts the process."""
        if getpid() != self.pid:
            keep(self.handle)


class Device:
    """No method waits for the device. An event is read once, by `finished_at` or by `intervals`."""

    def __init__(self, backend: Backend, index: int, number: int, is_capturing: Callable[[], bool]) -> None:
        self.backend, self.index, self.number = backend, index, number
        self.is_capturing = is_capturing
        self.stream = backend.current_stream(index)  # the model's, on which events go
        self._stream_id = self.stream.stream_id
        self._computing = {self._stream_id: self.stream}
        self.serving: dict[int, int] = {}  # streams that copy or communicate, and that activity
        self._free: list[Event] = []
        self._clock = HostClock()
        # Each event is measured from the one read before it: elapsed_time has only single precision.
        self._anchor: Event | None = None
        self._anchor_ns = 0.0

    def follow_current_stream(self) -> None:
        """Called where the model runs."""
        if self.backend.current_stream_id(self.index) != self._stream_id and not self.is_capturing():
            self.stream = self.backend.current_stream(self.index)
            self._stream_id = self.stream.stream_id
            self.serving.pop(self._stream_id, None)
            self.add_stream(self.stream)

    def add_stream(self, stream: Any) -> None:
        """Work on it counts as busy from now on, unless it turns out to copy or communicate."""
        key = stream.stream_id
        if key not in self._computing and key not in self.serving:
            if len(self._computing) >= MOST_STREAMS:
                del self._computing[next(each for each in self._computing if each != self._stream_id)]
            self._computing[key] = stream

    def is_on_model_stream(self, activity: int) -> bool:
        """Asked at a copy or a collective. If not, the current stream is taken to be there for that activity."""
        if (key := self.backend.current_stream_id(self.index)) == self._stream_id:
            return True
        self.serving[key] = activity
        self._computing.pop(key, None)
        return False

    def is_busy(self) -> bool:
        return not all([stream.query() for stream in list(self._computing.values())])  # noqa: C419 - it is quicker

    def selected(self) -> AbstractContextManager[object]:
        return self.backend.selected(self.index)

    def record(self) -> Event | None:
        """Put an event behind all work queued so far. None during a capture."""
        if self.is_capturing():
            return None
        event = self._free.pop() if self._free else Event(self.backend.new_event())
        event.not_before = monotonic_ns()
        event.handle.record(self.stream)
        return event

    def finished_at(self, event: Event) -> int | None:
        """When the device reached the event, on the host's clock; None if it has not yet. Call it `selected`."""
        if not _is_done(event):
            return None
        if self._anchor is not None:
            self._anchor_ns += self._anchor.handle.elapsed_time(event.handle) * _NS_IN_MS
            self._free.append(self._anchor)
        self._anchor = event
        return self._clock.place(self._anchor_ns, event.not_before, monotonic_ns())

    def intervals(self, events: Sequence[Event]) -> list[int] | None:
        """The nanoseconds from each event to the next; None until the device has reached them all."""
        with self.selected():
            if self.is_capturing() or not all(map(_is_done, reversed(events))):
                return None
            elapsed = [round(a.handle.elapsed_time(b.handle) * _NS_IN_MS) for a, b in itertools.pairwise(events)]
        self._free += events
        return elapsed

    def memory(self) -> Memory | None:
        return self.backend.memory(self.index)


def _is_done(event: Event) -> bool:
    asked = monotonic_ns()
    if event.handle.query():
        return True
    event.not_before = asked
    return False
