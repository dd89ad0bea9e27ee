"""Adds up a thread's records instead of keeping them, by the rules of the ledger. It needs no numpy."""

from __future__ import annotations

import math
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

from unstall.store import format as fmt
from unstall.store import tables
from unstall.store.tables import FOLDED_COUNTS, FOLDED_SLOTS, PAUSED, Table
from unstall.timeline.codes import USEFUL, Activity, Outcome, ThreadState

_FORWARDS = frozenset({Activity.FORWARD, Activity.COMPILED})
_PASSES = _FORWARDS | {Activity.BACKWARD, Activity.UPDATE}
# The loop lasts until the last of these ends.
_IN_LOOP = _PASSES | {Activity.LOSS, Activity.NEXT}
_MOST_HELD = 1 << 17  # of marks or rows that wait for a later one


class _Spans:
    """Intervals, asked about in the order of time."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[float, float]] = deque(maxlen=_MOST_HELD)

    def overlap(self, start: int, end: int) -> float:
        waiting, total = self.waiting, 0.0
        while waiting and waiting[0][0] < end:
            total += max(0, min(waiting[0][1], end) - max(waiting[0][0], start))
            if waiting[0][1] > end:
                break
            waiting.popleft()
        return total


class Fold:
    """Nanoseconds `spent` and `lost` by activity, from one mark until the end of the loop so far.

    As in the ledger, a pull at an epoch's boundary counts as ITER, and plain tensor code of a pass as FORWARD.
    """

    def __init__(self, origin: int, last_kept_mark: int | None) -> None:
        self._origin = origin
        self._marks = deque([] if last_kept_mark is None else [last_kept_mark])
        self._counts: Counter[str] = Counter(updates=int((last_kept_mark or 0) & 0xFF == fmt.BEGINS | Activity.UPDATE))
        self._until = self._marked_until = 0
        self._totals = [0.0] * (2 * FOLDED_SLOTS)
        self._unsettled: list[tuple[int, float, float]] = []  # slot, spent and lost; they may prove to be shutdown
        self._plain = self._plain_lost = self._plain_slowed = 0.0  # the script's own code, until it is known what for
        self._follows_forward = False
        self._boundaries, self._pauses, self._gil_waits = _Spans(), _Spans(), _Spans()
        self._steps: deque[int] = deque(maxlen=_MOST_HELD)
        self._progress: deque[tuple[int, int]] = deque()
        self._has_device = False
        self._done = 0

    def add(self, payloads: Mapping[int, bytes], collections: bytes, *, last: bool = False) -> None:
        """A row follows its marks by a moment, so marks are added up only at the next call."""
        ready = len(self._marks)
        self._take(payloads)
        self._pauses.waiting.extend(
            row[:2] for row in _rows(tables.COLLECTIONS, {tables.COLLECTIONS.kind: collections})
        )
        marks = self._marks
        for _ in range((len(marks) if last else ready) - 1):
            start, end = (marks[0] >> fmt.MARK_SHIFT) + self._origin, (marks[1] >> fmt.MARK_SHIFT) + self._origin
            is_device_behind = self._has_device and not (self._progress and self._progress[-1][0] >= end)
            if is_device_behind and not last and len(marks) < _MOST_HELD:
                break
            self._add_segment(marks.popleft() & fmt.BEGINS - 1, start, end)

    def row(self) -> tuple[float, ...]:
        """For tables.FOLDED."""
        until = max(self._until, self._marked_until)
        return until, *(self._counts[name] for name in FOLDED_COUNTS), *self._totals

    def _take(self, payloads: Mapping[int, bytes]) -> None:
        counts, marks = self._counts, payloads.get(fmt.MARKS, b"")
        self._marks.extend(array("Q", marks))
        counts["updates"] += marks[::8].count(fmt.BEGINS | Activity.UPDATE)
        for time, evaluating in _rows(tables.STEPS, payloads):
            self._steps.append(time)
            counts["steps"] += 1
            counts["eval_steps"] += evaluating
        for (time,) in _rows(tables.MARKED_STEPS, payloads):
            self._marked_until = time
            counts["marked_steps"] += 1
        for _, start, end, outcome, nested, _, seq, *_ in _rows(tables.NEXT_CALLS, payloads):
            if not nested:
                counts["pulls"] += outcome == Outcome.BATCH
                if seq == 0 or outcome == Outcome.END:
                    self._boundaries.waiting.append((start, end))
        for time, weight, _, state, _ in _rows(tables.SAMPLES, payloads):
            if state == ThreadState.WAITING_FOR_GIL and math.isfinite(weight):
                self._gil_waits.waiting.append((time - weight, time))
        self._progress.extend(_rows(tables.DEVICE_PROGRESS, payloads))
        self._has_device = self._has_device or bool(self._progress)

    def _add_segment(self, activity: int, start: int, end: int) -> None:
        paused, slowed = self._pauses.overlap(start, end), self._gil_waits.overlap(start, end)
        spent, backlog = end - start - paused, self._backlog_at(start)
        lost, slowed = max(0, spent - backlog), max(0, min(slowed, spent) - backlog)
        if paused:
            self._unsettled.append((PAUSED, paused, max(0, end - start - backlog) - lost))
        while self._steps and self._steps[0] <= start:
            self._steps.popleft()
            self._follows_forward = False
        if activity == Activity.OTHER:
            self._plain += spent
            self._plain_lost += lost
            self._plain_slowed += slowed
            return
        if activity in _IN_LOOP or activity == Activity.ITER:
            self._decide_plain_code(activity)
        slot = Activity.ITER if activity == Activity.NEXT and self._boundaries.overlap(start, end) else activity
        if activity == Activity.COLLECTIVE and self._has_device:  # it loses what it adds to the device's queue
            lost = max(0, end + self._backlog_at(end) - start - backlog)
        lost = slowed if activity in USEFUL else 0 if activity == Activity.PROFILER else lost
        self._unsettled.append((slot, spent, lost))
        if activity in _IN_LOOP or len(self._unsettled) > _MOST_HELD:
            self._settle(end)

    def _decide_plain_code(self, then: int) -> None:
        goes_on_with_pass = self._follows_forward and (then in _FORWARDS or then == Activity.LOSS)
        if then == Activity.BACKWARD or goes_on_with_pass:
            self._unsettled.append((Activity.FORWARD, self._plain, self._plain_slowed))
        else:
            self._unsettled.append((Activity.OTHER, self._plain, self._plain_lost))
        self._plain = self._plain_lost = self._plain_slowed = 0.0
        if then in _PASSES:
            self._follows_forward = then in _FORWARDS

    def _settle(self, until: int) -> None:
        for slot, spent, lost in self._unsettled:
            self._totals[slot] += spent
            self._totals[FOLDED_SLOTS + slot] += lost
        self._unsettled.clear()
        self._until = until

    def _backlog_at(self, instant: int) -> int:
        progress = self._progress
        while progress and progress[0][0] <= instant:
            self._done = progress.popleft()[1]
        return max(0, self._done - instant)


def _rows(table: Table, payloads: Mapping[int, bytes]) -> Iterator[Any]:
    return table.unpack_all(payloads.get(table.kind, b""))
