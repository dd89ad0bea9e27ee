"""What a process reads, and what its fetches are blocked on."""

from __future__ import annotations

import sys
import threading
from time import monotonic_ns

from unstall.capture.blockers import STORAGE_KINDS, blocker_of
from unstall.capture.threads import ThreadHandle
from unstall.store.notes import Blocker
from unstall.store.tables import BLOCKED_ON, READS, UNKNOWN
from unstall.store.writer import Writer

LOOK_AT_EVERY = 4  # of the samples that find a fetch blocked
MAX_HELPERS = 16
# Counting opens needs an audit hook, which slows Python a little and cannot be removed. So only a worker gets one,
# and only once it has been found blocked this often.
BLOCKED_BEFORE_COUNTING = 8


class Reading:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._blocked = 0
        self._numbers: dict[Blocker, int] = {}
        self._opens = UNKNOWN

    def found_blocked(self, thread: ThreadHandle, is_worker: bool) -> None:
        self._blocked += 1
        if is_worker and self._blocked == BLOCKED_BEFORE_COUNTING:
            self._count_opens_of(thread.ident)
        if self._blocked % LOOK_AT_EVERY or (blocker := blocker_of(thread)) is None:
            return
        if blocker.kind in ("lock", "sleep"):  # it may be waiting for a thread that downloads
            blocker = _blocker_of_helpers(thread) or blocker
        if blocker not in self._numbers:
            self._numbers[blocker] = len(self._numbers)
            self._writer.note(blocker)
        self._writer.stream(0).add(BLOCKED_ON, monotonic_ns(), self._numbers[blocker])

    def write_totals(self) -> None:
        try:
            with open("/proc/self/io") as file:
                counters = dict(map(str.split, file))
        except OSError:
            return
        totals = int(counters["rchar:"]), int(counters["read_bytes:"]), self._opens
        self._writer.stream(0).add(READS, monotonic_ns(), *totals)

    def _count_opens_of(self, ident: int) -> None:
        def count(event: str, _: object) -> None:
            if event == "open" and threading.get_ident() == ident:
                self._opens += 1

        self._opens = 0
        sys.addaudithook(count)
        self.write_totals()


def _blocker_of_helpers(thread: ThreadHandle) -> Blocker | None:
    helpers = (each for each in threading.enumerate()[:MAX_HELPERS] if each.ident != thread.ident)
    blockers = (blocker_of(ThreadHandle(each.ident or 0, each.native_id or 0)) for each in helpers)
    return next((blocker for blocker in blockers if blocker is not None and blocker.kind in STORAGE_KINDS), None)
