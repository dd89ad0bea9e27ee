"""What a thread records at every step, kept as it comes until the writing thread packs it."""

from __future__ import annotations

import threading
from typing import Any

from unstall.store.format import BEGINS, MARK_SHIFT
from unstall.store.tables import NEXT_CALLS, STEPS
from unstall.store.writer import Stream
from unstall.timeline.codes import Activity

# Past this many values the thread packs its own marks, since the writing thread may be stuck on a disk. It also
# bounds what a very quick loop adds to the process's memory between two flushes.
LONGEST = 10_000
# In place of a mark's code: the plain tensor code that leads to the next backward pass is the model, not its loss.
NO_FORWARD_SEEN = -1
_BACKWARD_BEGINS = BEGINS | Activity.BACKWARD
_ACTIVITY_BITS = BEGINS - 1


class Journal:
    """Between torch's operators the caches are cold, and packing costs several times what it does in one go.

    The lists are flat, since tuples that stay would make the job's garbage collector run more often.
    """

    def __init__(self, stream: Stream, origin: int) -> None:
        self.marks: list[int] = []  # an instant, then its code
        self.steps: list[Any] = []  # the values of rows
        self.pulls: list[Any] = []
        self._stream, self._origin = stream, origin
        self._spent = [0] * Activity.COUNT
        self._activity, self._since, self._plain_code = Activity.OTHER, origin, Activity.LOSS
        self._lock, self._is_packing = threading.RLock(), False
        stream.before_drain = self.pack

    def spent(self) -> list[int]:
        """Nanoseconds on the host, by activity other than OTHER."""
        self.pack()
        return self._spent[:]

    def pack(self) -> None:
        with self._lock:
            if self._is_packing:  # a signal handler has interrupted it
                return
            try:
                self._is_packing = True
                self._pack_marks()
                for table, values in ((STEPS, self.steps), (NEXT_CALLS, self.pulls)):
                    taken = values[:]
                    del values[: len(taken)]
                    self._stream.add_flat(table, taken)
            finally:
                self._is_packing = False

    def _pack_marks(self) -> None:
        taken, packed, spent = self.marks[:], [], self._spent[:]
        origin, activity, since = self._origin, self._activity, self._since
        for now, code in zip(taken[::2], taken[1::2], strict=True):
            if code == NO_FORWARD_SEEN:
                self._plain_code = Activity.FORWARD
                continue
            if code == _BACKWARD_BEGINS:
                activity, self._plain_code = activity or self._plain_code, Activity.LOSS
            spent[activity] += now - since
            activity, since = code & _ACTIVITY_BITS, now
            packed.append((now - origin) << MARK_SHIFT | code)
        del self.marks[: len(taken)]
        self._spent, self._activity, self._since = spent, activity, since
        self._stream.add_marks(packed)
