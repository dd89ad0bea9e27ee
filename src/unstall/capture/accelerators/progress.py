"""How far a device has got with what the host queued: events at the edges of phases and waits, read later."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Protocol

from unstall.capture.accelerators.device import Device, Event
from unstall.store.format import BEGINS
from unstall.store.tables import DEVICE_PROGRESS, FURTHER_PROGRESS
from unstall.store.writer import Stream
from unstall.timeline.codes import USEFUL, Activity

_PASSES = frozenset({Activity.FORWARD, Activity.COMPILED, Activity.BACKWARD})
# An event before a wait also covers what the loop's own code queued.
_EVENT_BEFORE = _PASSES | {
    Activity.NEXT,
    Activity.ITER,
    Activity.SYNC,
    Activity.TRANSFER,
    Activity.CHECKPOINT,
    Activity.COLLECTIVE,
}
_EVENT_AFTER = USEFUL | {Activity.TRANSFER, Activity.COLLECTIVE}
# By the activity that ends, and then by the code of the mark that ends it.
_NEEDS_EVENT = [
    [code - BEGINS in _EVENT_BEFORE if code >= BEGINS else old in _EVENT_AFTER for code in range(2 * BEGINS)]
    for old in range(Activity.COUNT)
]
_BEGINS_PASS = frozenset(BEGINS | activity for activity in _PASSES)
_BEGINS_BACKWARD = BEGINS | Activity.BACKWARD
# The queue's sampler reads events while the training thread waits. That thread does it itself only past this many.
COLLECT_EVERY = 256
MAX_PENDING = 8192


Mark = Callable[[tuple[int, int]], None]


class Switch(Protocol):
    """A guard."""

    on: bool

    def fail(self, error: Exception) -> None: ...


class Progress:
    def __init__(self, device: Device, stream: Stream, activity: int) -> None:
        self.device = device
        self.spent = [0] * Activity.COUNT  # on the device, by the activity that queued the work
        self.pending: deque[tuple[Event, int, int, int]] = deque()
        self._stream = stream
        self._since, self._activity = monotonic_ns(), activity
        self._done = 0
        self._collect_in = COLLECT_EVERY
        self._collecting = threading.Lock()

    def marking(self, mark: Mark, guard: Switch) -> Mark:
        """Adds the events to a way of marking. It runs a dozen times a step, so it is its own guard."""
        pending, device = self.pending, self.device

        def mark_with_event(instant_and_code: tuple[int, int]) -> None:
            mark(instant_and_code)
            since, old, (now, code) = self._since, self._activity, instant_and_code
            self._since, self._activity = now, code % BEGINS
            if _NEEDS_EVENT[old][code] and guard.on:
                try:
                    if code in _BEGINS_PASS:
                        device.follow_current_stream()
                    if len(pending) < MAX_PENDING and (event := device.record()) is not None:
                        is_loss = code == _BEGINS_BACKWARD and not old
                        pending.append((event, since, now, Activity.LOSS if is_loss else old))
                    self._collect_in -= 1
                    if self._collect_in <= 0:
                        self.collect()
                except Exception as error:  # noqa: BLE001
                    guard.fail(error)

        return mark_with_event

    def collect(self) -> None:
        """On one of the job's threads."""
        if not self.device.is_capturing():
            self.collect_unchecked()

    def collect_unchecked(self) -> None:
        """The caller knows that no graph is being captured."""
        self._collect_in = COLLECT_EVERY
        if not self.pending or not self._collecting.acquire(blocking=False):
            return
        try:
            with self.device.selected():
                self._read_finished()
        finally:
            self._collecting.release()

    def _read_finished(self) -> None:
        pending, finished_at, number = self.pending, self.device.finished_at, self.device.number
        while pending and (done := finished_at(pending[0][0])) is not None:
            _, since, queued, activity = pending.popleft()
            self.spent[activity] += max(0, done - max(since, self._done))
            self._done = done
            if number:
                self._stream.add(FURTHER_PROGRESS, number, queued, done)
            else:
                self._stream.add(DEVICE_PROGRESS, queued, done)
