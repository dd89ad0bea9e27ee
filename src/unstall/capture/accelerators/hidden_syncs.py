"""Finds syncs inside operators, such as indexing with a mask, which no hook can see.

In a sync, the training thread stays in one operator until the device has done all that was queued, and then moves on.
A full launch queue lets it go sooner, and a long operator on the CPU later. Whether it sleeps or spins does not matter.
"""

from __future__ import annotations

import sys
from time import monotonic_ns
from types import FrameType

from unstall.capture.accelerators.device import Device, Event
from unstall.capture.sampling.kinds import CodeKinds
from unstall.capture.state.stacks import Lines, StackTable, lines_of
from unstall.capture.state.track import Track
from unstall.store.tables import HIDDEN_SYNCS
from unstall.timeline.codes import USEFUL, Activity, Stage

POLL_S = 0.0003
# A backward pass is one call, whatever happens inside it.
_WATCHED = (USEFUL | {Activity.OTHER}) - {Activity.BACKWARD}


class SyncWatch:
    """It runs on the queue sampler's thread, and follows one suspected sync at a time."""

    def __init__(self, track: Track, stacks: StackTable) -> None:
        self._track, self._stacks, self._kinds = track, stacks, CodeKinds()
        self._events: dict[int, Event] = {}  # one for each device
        self._device: Device | None = None
        self._place: tuple[int, int] | None = None
        self._lines: Lines = ()
        self._began = self._last_seen = self._polls_before = self._polls_after = 0

    @property
    def is_watching(self) -> bool:
        return self._device is not None

    @property
    def is_confirmed(self) -> bool:
        """The thread has been seen to stay where it is."""
        return self._device is not None and self._polls_before > 0

    def waited_s(self, now: int) -> float:
        return (now - self._began) / 1e9

    def begin(self, device: Device) -> None:
        """The device has just been found busy."""
        if self._track.activity in _WATCHED and (frame := self._frame()) is not None:
            self._device, self._place, self._lines = device, (id(frame), frame.f_lasti), ()
            self._began, self._polls_before, self._polls_after = monotonic_ns(), 0, 0

    def give_up(self) -> None:
        self._device = None

    def poll(self) -> None:
        if (device := self._device) is None:
            return
        frame = self._frame()
        # Calls in a loop share a place, but a thread that has finished one is found waiting for the GIL.
        stays = frame is not None and (id(frame), frame.f_lasti) == self._place
        stays = stays and self._track.activity in _WATCHED and not self._track.thread.is_waiting_for_gil()
        if self._lines:
            self._follow(device, stays)
        elif frame is not None and stays and self._kinds.of(frame, is_blocked=True) == Stage.TENSORS:
            self._lines = lines_of(frame)
            if device.number not in self._events:
                self._events[device.number] = Event(device.backend.new_event())
            self._events[device.number].handle.record(device.stream)
        else:
            self.give_up()

    def _follow(self, device: Device, stays: bool) -> None:
        with device.selected():
            is_drained, now = self._events[device.number].handle.query(), monotonic_ns()
        if stays and not self._polls_after:  # once more after the device has finished, since waking takes a moment
            self._last_seen = now
            self._polls_before, self._polls_after = self._polls_before + (not is_drained), int(is_drained)
            return
        if is_drained and not stays and self._polls_before:
            end = (self._last_seen + now) // 2
            self._track.stream.add(HIDDEN_SYNCS, self._began, end, self._stacks.number(self._lines))
        self.give_up()

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._track.thread.ident)
