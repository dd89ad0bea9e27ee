"""How far a device has got with what the host queued: events at the edges of phases and waits, read later."""

from __future__ import annotations

from collections import deque
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators import Device
from unstall.capture.hooking.guard import Guard
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store.tables import DEVICE_PROGRESS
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
COLLECT_EVERY = 64  # events
MAX_PENDING = 4096


def follow(device: Device, track: Track, session: Session, guard: Guard) -> None:
    """From now on the thread's work is timed on this device."""
    progress = Progress(device, track)
    track.device, track.device_spent = device, progress.spent
    track.collect_device_events = guard.guarded(progress.collect)
    track.add_observer(guard.guarded(progress.observe))
    session.totals.is_device_timed = True
    session.writer.note(device.note)


class Progress:
    def __init__(self, device: Device, track: Track) -> None:
        self.spent = [0] * Activity.COUNT  # on the device, by the activity that queued the work
        self._device = device
        self._stream = track.stream
        self._pending: deque[tuple[Any, int, int, int]] = deque()
        self._since = monotonic_ns()
        self._done = 0
        self._collect_in = COLLECT_EVERY

    def observe(self, old: int, new: int, begins: bool, now: int) -> None:
        since, self._since = self._since, now
        if not (new in _EVENT_BEFORE if begins else old in _EVENT_AFTER):
            return
        if begins and new in _PASSES:
            self._device.follow_current_stream()
        self._collect_in -= 1
        if not self._collect_in:
            self.collect()
        if len(self._pending) < MAX_PENDING and (event := self._device.record()) is not None:
            is_loss = old == Activity.OTHER and new == Activity.BACKWARD
            self._pending.append((event, since, now, Activity.LOSS if is_loss else old))

    def collect(self) -> None:
        pending, finished_at, self._collect_in = self._pending, self._device.finished_at, COLLECT_EVERY
        while pending and (done := finished_at(pending[0][0])) is not None:
            _, since, queued, activity = pending.popleft()
            self.spent[activity] += max(0, done - max(since, self._done))
            self._done = done
            self._stream.add(DEVICE_PROGRESS, queued, done)
