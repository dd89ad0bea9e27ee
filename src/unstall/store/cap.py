"""Keeps a host's files under the cap on disk: says when segments end, and starts the compaction of the oldest."""

from __future__ import annotations

import contextlib
import enum
import os
import subprocess
import sys
import time

from unstall.store import segments
from unstall.store.writer import Writer
from unstall.timeline import facts

MB = 1_000_000  # the unit in which users give the cap
DEFAULT_CAP = 500 * MB  # for each host
SMALLEST_CAP = 10 * MB  # so that one flush is small beside it

# Shares of the cap.
SEGMENT_SHARE = 0.05  # the segments with one number together; a compaction holds two such sets in memory
KEPT_SHARE = 0.55
_MONITOR_COMPACTS_FROM = 0.6
_RANK_COMPACTS_FROM = 0.65  # so only where the monitor is gone
_FULL_SHARE = 0.9
_ENDINGS_SHARE = 0.97
_RANK_COUNTS_EVERY = 1 / 2000  # of its own bytes, as its workers may write many times more

# Listing a large folder on a network file system is slow, so it gets at most this share of the time.
_LISTING_BUDGET = 0.005
_RETRY_S = 60  # after a compaction that failed
_REST = 2  # after one that made too little room, as a multiple of its time
_HOLDS_OUR_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_WAS_FULL = "old records were not compacted in time, so new ones were held back for a while."


class Room(enum.IntEnum):
    PLENTY = 0
    FOR_ENDINGS = 1  # so that the counts of short-lived workers are not lost while a compaction catches up
    NONE = 2


def read_state(folder: str, host: str) -> tuple[int, Room]:
    """The number of the segments that a host's processes write now, and the room that is left for them."""
    try:
        with open(_state_file(folder, host)) as file:
            number, room = map(int, file.read().split())
        return number, Room(room)
    except (OSError, ValueError):
        return 0, Room.PLENTY


def write_state(folder: str, host: str, number: int, room: Room) -> None:
    path = _state_file(folder, host)
    with open(draft := f"{path}.{os.getpid()}", "w") as file:
        file.write(f"{number} {room.value}\n")
    os.replace(draft, path)


def _state_file(folder: str, host: str) -> str:
    return os.path.join(folder, f"{host}-segment")


class DiskCap:
    """One process's part in it. Only the thread that flushes may call it."""

    def __init__(self, writer: Writer, cap: int, *, is_monitor: bool = False) -> None:
        self._writer, self._cap, self._is_monitor = writer, cap, is_monitor
        self._folder, self._host = os.path.dirname(writer.path), writer.host
        self._is_full = self._was_full = False
        self._counted_at_size = 0
        self._count_due = self._retry_due = self._started_at = 0.0
        self._compaction: subprocess.Popen[bytes] | None = None

    def flush(self, *, last: bool = False) -> None:
        """While the host is full, records wait in the writer's buffers. A file that exists still gets its end."""
        number, room = read_state(self._folder, self._host)
        self._is_full = room != Room.PLENTY
        self._writer.segment = max(self._writer.segment, number)
        if not self._is_full or (last and (self._writer.size or room == Room.FOR_ENDINGS)):
            self._writer.flush(last=last)

    def enforce(self) -> None:
        """The monitor does this all the time. A rank does it now and then, in case the monitor is gone."""
        began, grown = time.monotonic(), self._writer.size - self._counted_at_size
        if began >= self._count_due and (self._is_monitor or self._is_full or grown >= _RANK_COUNTS_EVERY * self._cap):
            with contextlib.suppress(OSError):  # a flush says what is wrong with the disk
                sizes = segments.sizes_on(self._host, self._folder)
                self._counted_at_size = self._writer.size
                self._count_due = began + (time.monotonic() - began) / _LISTING_BUDGET
                self._act_on(sizes)

    def close(self) -> None:
        """A compaction can be killed at any moment."""
        if self._compaction is not None:
            self._compaction.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._compaction.wait(1)

    def _act_on(self, sizes: dict[str, int]) -> None:
        files, state = segments.current(sizes), read_state(self._folder, self._host)
        number = max([state[0], *(each.number + each.is_summary for each in files)])
        share = _MONITOR_COMPACTS_FROM if self._is_monitor else _RANK_COMPACTS_FROM
        room = Room(sum(sum(sizes.values()) >= limit * self._cap for limit in (_FULL_SHARE, _ENDINGS_SHARE)))
        is_full = room != Room.PLENTY
        is_due = is_full or sum(sizes[each.name] for each in files) >= share * self._cap
        newest = sum(sizes[each.name] for each in files if each.number == number)
        oldest = min((each.number for each in files if not each.is_summary), default=None)
        if newest >= SEGMENT_SHARE * self._cap or (is_due and oldest is not None and not is_closed(oldest, number)):
            number += 1
        if (number, room) != state:
            write_state(self._folder, self._host, number, room)
        if is_full and not self._was_full:
            self._was_full = True
            self._writer.note(facts.Problem("compaction", _WAS_FULL))
        if self._compaction is not None and (code := self._compaction.poll()) is not None:
            now = time.monotonic()
            rest_s = _RETRY_S if code else _REST * (now - self._started_at) * is_due
            self._compaction, self._retry_due = None, now + rest_s
        if is_due and self._compaction is None and time.monotonic() >= self._retry_due:
            self._compaction, self._started_at = self._start_compaction(), time.monotonic()

    def _start_compaction(self) -> subprocess.Popen[bytes]:
        """In a process of its own, since it needs numpy and memory, and must not hold the job's GIL."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("UNSTALL_")}
        environment["PYTHONPATH"] = os.pathsep.join([_HOLDS_OUR_PACKAGE, *filter(None, sys.path)])
        return subprocess.Popen(
            [sys.executable, "-m", "unstall.compaction", self._folder, self._host, str(self._cap)],
            env=environment | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of the job's signals
        )


def is_closed(number: int, newest: int) -> bool:
    """A process learns of a new number only at its next flush, so the segment before may still grow."""
    return number < newest - 1
