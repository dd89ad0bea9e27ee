"""Samples the main thread from the import of torch until the process first loads or trains.

It keeps only totals, in memory, so a process that never gets that far writes nothing.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from time import monotonic_ns
from types import FrameType

from unstall.capture.hooking.guard import Guard
from unstall.capture.sampling.periodic import PeriodicThread
from unstall.capture.sampling.threads import ThreadHandle
from unstall.capture.state.session import Session
from unstall.capture.state.stacks import Lines, is_users, lines_of
from unstall.capture.state.track import Track
from unstall.store.tables import SAMPLES
from unstall.timeline.codes import Stage, ThreadState

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 2.0
PAUSE_SHARE = 0.01  # of the time so far
MAX_STACKS = 2000
_STOP_S = 0.05


class StartupSampler:
    def __init__(self) -> None:
        self._thread: PeriodicThread | None = None
        self._totals: Counter[tuple[Lines, int]] = Counter()  # nanoseconds, by stack and state
        self._started = self._sampled_at = 0
        self._cpu = 0.0

    def begin(self, guard: Guard) -> None:
        main = threading.main_thread()
        handle, sample = ThreadHandle(main.ident or 0, main.native_id or 0), guard.guarded(self._sample)
        self._started = self._sampled_at = monotonic_ns()
        self._cpu = handle.cpu_ns()
        self._thread = PeriodicThread(self._pause, lambda _late_ns: sample(handle))
        self._thread.start()

    def hand_over(self, session: Session, track: Track) -> None:
        """The process's own sampler goes on from here. A forked rank also gives its parent's start."""
        self.end()
        totals, self._totals = self._totals.copy(), Counter()
        if not session.is_worker:
            for (lines, state), weight in totals.items():
                track.stream.add(
                    SAMPLES, session.writer.origin, weight, session.stacks.number(lines), state, Stage.NONE
                )

    def end(self) -> None:
        self.pause(_STOP_S)
        self._thread = None

    def pause(self, timeout: float) -> None:
        if (thread := self._thread) is not None:
            thread.stop(timeout)
            thread.wait_until_gone(timeout)

    def resume(self) -> None:
        if (thread := self._thread) is not None:
            thread.start()

    def after_fork_in_child(self) -> None:
        self._thread = None

    def _pause(self) -> float:
        return min(max(SHORTEST_PAUSE_S, (self._sampled_at - self._started) / 1e9 * PAUSE_SHARE), LONGEST_PAUSE_S)

    def _sample(self, main: ThreadHandle) -> None:
        now, cpu = monotonic_ns(), main.cpu_ns()
        elapsed, used, self._sampled_at, self._cpu = now - self._sampled_at, cpu - self._cpu, now, cpu
        state = ThreadState.BLOCKED if used < elapsed / 2 else ThreadState.ON_CPU
        key = _from_users_line(sys._current_frames().get(main.ident)), state
        if key[0] and (key in self._totals or len(self._totals) < MAX_STACKS):
            self._totals[key] += elapsed


def _from_users_line(frame: FrameType | None) -> Lines:
    """Outwards from the user's innermost line, since nested imports are far deeper than a stack that is kept."""
    innermost = frame
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return lines_of(frame) if frame is not None else lines_of(innermost)[:1]
