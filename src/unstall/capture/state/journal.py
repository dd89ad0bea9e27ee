"""What a thread records at every step, kept as it comes until the writing thread packs it."""

from __future__ import annotations

import itertools
import operator
import struct
import threading
from array import array
from typing import Any

from unstall.store.format import BEGINS, MARK_SIZE
from unstall.store.tables import NEXT_CALLS, STEPS
from unstall.store.writer import Stream
from unstall.timeline.codes import Activity

# Past this many values the thread packs its own marks, since the writing thread may be stuck on a disk. It also
# bounds what a very quick loop adds to the process's memory between two flushes.
LONGEST = 10_000
# In place of a mark's code: the plain tensor code that led to this backward pass was the model, not its loss.
NO_FORWARD_SEEN = BEGINS - 1
# By the code of the mark that ends it, the activity that the loop's own code counts as.
_PLAIN_CODE_BEFORE: list[int] = [Activity.OTHER] * 2 * BEGINS
_PLAIN_CODE_BEFORE[BEGINS | Activity.BACKWARD], _PLAIN_CODE_BEFORE[NO_FORWARD_SEEN] = Activity.LOSS, Activity.FORWARD


class Journal:
    """Between torch's operators the caches are cold, and packing costs several times what it does in one go.

    The lists are flat, since tuples that stay would make the job's garbage collector run more often.
    """

    def __init__(self, stream: Stream, origin: int) -> None:
        self.marks: list[int] = []  # an instant, then its code
        self.steps: list[Any] = []  # the values of rows
        self.next_calls: list[Any] = []
        self._stream, self._origin = stream, origin
        self._spent = [0] * 2 * BEGINS  # by a mark's code
        self._code, self._since = Activity.OTHER, origin
        self._lock, self._is_packing = threading.RLock(), False
        stream.before_drain = self.pack

    def spent(self) -> list[int]:
        """Nanoseconds on the host, by activity other than OTHER."""
        self.pack()
        return [self._spent[activity] + self._spent[BEGINS | activity] for activity in range(Activity.COUNT)]

    @property
    def latest_mark_at(self) -> int:
        return next(iter(self.marks[-2:]), self._since)

    def pack_if_long(self) -> None:
        if len(self.marks) > LONGEST or len(self.next_calls) > LONGEST:
            self.pack()

    def pack(self) -> None:
        with self._lock:
            if self._is_packing:  # a signal handler has interrupted it
                return
            try:
                self._is_packing = True
                self._pack_marks()
                for table, values in ((STEPS, self.steps), (NEXT_CALLS, self.next_calls)):
                    taken = values[:]
                    del values[: len(taken)]
                    self._stream.add_flat(table, taken)
            finally:
                self._is_packing = False

    def _pack_marks(self) -> None:
        taken, spent, previous, since = self.marks[:], self._spent[:], self._code, self._since
        instants, codes = taken[::2], bytes(taken[1::2])
        for now, code in zip(instants, codes, strict=True):
            if counted_as := previous or _PLAIN_CODE_BEFORE[code]:
                spent[counted_as] += now - since
            previous, since = code, now
        if NO_FORWARD_SEEN in codes:
            instants = [now for now, code in zip(instants, codes, strict=True) if code != NO_FORWARD_SEEN]
            codes = codes.replace(bytes([NO_FORWARD_SEEN]), b"")
        packed = _packed(instants, codes, self._origin)
        del self.marks[: len(taken)]
        self._spent, self._code, self._since = spent, previous, since
        self._stream.add_marks(packed)


def _packed(instants: list[int], codes: bytes, origin: int) -> array[int]:
    """Each is `(instant - origin) << 8 | code`. Shifting the bytes of all at once takes half the time."""
    packed = bytearray(1) + struct.pack(f"{len(codes)}n", *map(operator.sub, instants, itertools.repeat(origin)))
    del packed[-1]
    packed[::MARK_SIZE] = codes
    return array("Q", packed)
