"""Notices that a process has stopped getting on, and notes where each of its threads stands."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import monotonic_ns

from unstall.capture.sampling.blockers import blocker_of
from unstall.capture.state.stacks import Lines, StackTable, is_users, lines_of
from unstall.capture.state.track import Track
from unstall.store import notes
from unstall.timeline.codes import Activity

SECOND_NS = 1_000_000_000
FIRST_NOTE_NS = 1 * SECOND_NS
# A stall is longer than all of these: a floor, many usual steps, and the longest pause that the job got over.
SHORTEST_STALL_S = 15.0
USUAL_STEPS = 20
LONGEST_PAUSES = 2
# Before the first step, in the script's own code and while it computes, long pauses are common and mean less.
MORE_PATIENCE = 4
PATIENCE_WITH_A_SAVE = 40
COMPUTING_SHARE = 0.5
# A thread that waits for a device or for other ranks may spin on its core.
_SPINNING = (Activity.SYNC, Activity.COLLECTIVE, Activity.TRANSFER)
MAX_THREADS = 8


class HangDetector:
    """Asked on the writing thread, so that the loop pays nothing for it."""

    def __init__(self, stacks: StackTable, shortest_s: float | None, now_ns: Callable[[], int] = monotonic_ns) -> None:
        self._stacks, self._now_ns = stacks, now_ns
        self._shortest_ns = (shortest_s or SHORTEST_STALL_S) * SECOND_NS
        self._started = self._since = now_ns()
        self._progress: object = None
        self._longest, self._cpu = 0, 0.0
        self._note_at = FIRST_NOTE_NS
        self._is_stalled = False

    def check(self, track: Track) -> notes.Standing | None:
        now, steps = self._now_ns(), track.steps.so_far
        in_the_loop = steps, track.steps.batches, track.journal.latest_mark_at
        progress = (track.output.position, track.stage) if track.is_worker else in_the_loop
        still = now - self._since
        if progress != self._progress or track.activity == Activity.COMPILE:
            was_stalled = self._is_stalled
            self._longest, self._cpu = max(self._longest, still), track.thread.cpu_ns()
            self._progress, self._since, self._note_at, self._is_stalled = progress, now, FIRST_NOTE_NS, False
            return notes.Standing(now, now, False, track.activity, track.stage, 0, None, []) if was_stalled else None
        usual = (self._since - self._started) / max(1, steps)
        patience = max(self._shortest_ns, USUAL_STEPS * usual * (steps > USUAL_STEPS), LONGEST_PAUSES * self._longest)
        patience *= self._allowance(track, still)
        stalls_now = not track.is_worker and not self._is_stalled and still >= patience
        if still < self._note_at and not stalls_now:
            return None
        self._note_at, self._is_stalled = 2 * still, self._is_stalled or stalls_now
        return self._describe(track, now)

    def _allowance(self, track: Track, still: int) -> int:
        if track.activity == Activity.CHECKPOINT:
            return PATIENCE_WITH_A_SAVE
        is_busy = track.thread.cpu_ns() - self._cpu > COMPUTING_SHARE * still
        is_computing = is_busy and track.device is None and track.activity not in _SPINNING
        return MORE_PATIENCE if is_computing or not track.steps.so_far or track.activity == Activity.OTHER else 1

    def _describe(self, track: Track, now: int) -> notes.Standing:
        frames, blocker = sys._current_frames(), blocker_of(track.thread)
        others = [
            lines_of(frames.get(each.ident or 0)) for each in threading.enumerate() if each.ident != track.thread.ident
        ]
        of_the_job = [lines for lines in others if not _is_multiprocessings(lines)]
        of_the_job.sort(key=lambda lines: not any(is_users(file) for file, _, _ in lines))
        return notes.Standing(
            now,
            self._since,
            self._is_stalled,
            track.activity,
            track.stage,
            self._stacks.number(lines_of(frames.get(track.thread.ident))),
            blocker.kind if blocker else None,
            [self._stacks.number(lines) for lines in of_the_job[:MAX_THREADS]],
        )


def _is_multiprocessings(lines: Lines) -> bool:
    """Or has no frames at all."""
    outermost = next((file for file, _, _ in reversed(lines) if not file.endswith("threading.py")), "multiprocessing")
    return "multiprocessing" in outermost
