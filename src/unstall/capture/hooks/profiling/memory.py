"""Memory before a step, after its forward pass and after its backward pass."""

from __future__ import annotations

import mmap
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators.backend import Memory
from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store.tables import MEMORY
from unstall.timeline.codes import UNKNOWN, Activity, Moment

# Unless every step is asked for: the first steps, in which the optimizer's state appears, and then one now and again.
FIRST_STEPS = 4
INTERVAL_NS = 1_000_000_000
_FORWARDS = frozenset({Activity.FORWARD, Activity.LOSS, Activity.COMPILED})


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    recorder.watch_steps(guard, lambda session: _Watcher(session, guard))


class _Watcher:
    def __init__(self, session: Session, guard: Guard) -> None:
        self._session = session
        self._observer = guard.guarded(self._observe)
        self._track: Track | None = None  # while its step is measured
        self._due = 0
        self._first_left = FIRST_STEPS

    def step_begins(self, track: Track, _evaluating: bool) -> None:
        if self._track is not None:
            self.close()
        now = monotonic_ns()
        if now >= self._due or self._session.options.memory or self._first_left > 0:
            self._first_left -= 1
            self._track, self._due = track, now + INTERVAL_NS
            track.add_observer(self._observer)
            self._measure(track, Moment.BEFORE_STEP)

    def close(self) -> None:
        if self._track is not None:
            self._track.drop_observer(self._observer)
            self._track = None

    def _observe(self, old: int, new: int, begins: bool, _now: int) -> None:
        if self._track is None:
            return
        if (new == Activity.BACKWARD and old == Activity.OTHER) if begins else old in _FORWARDS:
            self._measure(self._track, Moment.AFTER_FORWARD)
        elif not begins and old == Activity.BACKWARD:
            self._measure(self._track, Moment.AFTER_BACKWARD)

    def _measure(self, track: Track, moment: int) -> None:
        memory = (track.device and track.device.memory()) or _of_process(track)
        track.stream.add(MEMORY, monotonic_ns(), moment, *memory)
        self._session.totals.note_memory(moment, memory)


def _of_process(track: Track) -> Memory:
    pages = track.thread.resident_pages()
    return Memory(UNKNOWN if pages is None else pages * mmap.PAGESIZE, UNKNOWN, UNKNOWN)
