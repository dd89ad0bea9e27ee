"""Appends one process's records to its file, without ever making the caller wait for the disk."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence

from unstall.store import format as fmt
from unstall.store import notes, segments
from unstall.store.masked import masked
from unstall.store.tables import Table
from unstall.timeline import facts

BUFFER_BYTES = 1 << 20
BUFFER_MARKS = BUFFER_BYTES // 4
BUFFER_NOTES = 50_000


class Stream:
    """One thread's buffers. That thread appends, the writing thread drains, and the GIL keeps both atomic."""

    def __init__(self, thread: int, is_written: bool) -> None:
        self.thread = thread
        self.is_written = is_written  # a reader refuses a file with too many threads
        self.marks = array("Q")
        self.dropped = 0
        self.empty_drains = 0  # in a row
        self.before_drain: Callable[[], object] = bool
        self._rows: defaultdict[int, bytearray] = defaultdict(bytearray)

    @property
    def is_idle(self) -> bool:
        self.before_drain()
        return self.empty_drains > 1 and not self.marks and not any(list(self._rows.values()))

    def add(self, table: Table, *values: float) -> None:
        rows = self._rows[table.kind]
        if len(rows) < BUFFER_BYTES:
            rows += table.pack(*values)
        else:
            self.dropped += 1

    def add_flat(self, table: Table, values: list[float]) -> None:
        """Whole rows, one after the other."""
        rows = self._rows[table.kind]
        if len(rows) < BUFFER_BYTES:
            rows += b"".join(map(table.pack, *[iter(values)] * len(table.columns)))
        else:
            self.dropped += len(values) // len(table.columns)

    def add_marks(self, marks: Sequence[int]) -> None:
        room = max(0, BUFFER_MARKS - len(self.marks))
        self.marks.extend(marks[:room])
        self.dropped += max(0, len(marks) - room)

    def drain(self) -> dict[int, bytes]:
        """By kind."""
        self.before_drain()
        payloads = {}
        if marks := self.marks[:]:
            del self.marks[: len(marks)]
            payloads[fmt.MARKS] = marks.tobytes()
        for kind, rows in self._rows.copy().items():  # `list` of the items could let another thread run midway
            if payload := bytes(rows):
                del rows[: len(payload)]
                payloads[kind] = payload
        self.empty_drains = 0 if payloads else self.empty_drains + 1
        return payloads if self.is_written else {}


class Writer:
    """Only `flush` touches the disk, and it creates each segment's file when there is something to write."""

    def __init__(self, folder: str, process: notes.Process, origin: int) -> None:
        self.host = "".join(letter if letter.isalnum() else "_" for letter in process.host)
        self.path = os.path.join(folder, f"{self.host}-{process.pid}-{origin}{fmt.SUFFIX}")  # of segment 0
        self.segment = 0  # that the next flush writes to
        self.origin = origin
        self._streams: dict[int, Stream] = {}
        self._streams_made = 0
        self._notes: deque[facts.Fact | Callable[[], facts.Fact]] = deque([process])
        self._open_segment = 0
        self._is_created = False
        self._written = 0  # bytes that are known to be in the file
        self._unwritten = b""
        self._drained_at = origin
        self.size = 0  # of all that has been drained

    def stream(self, thread: int) -> Stream:
        return self._streams.get(thread) or self._streams.setdefault(thread, self._new_stream(thread))

    def _new_stream(self, thread: int) -> Stream:
        self._streams_made += 1
        if self._streams_made == fmt.MAX_THREADS:
            self.note(facts.Problem("threads", f"threads after the first {fmt.MAX_THREADS:,} are left out"))
        return Stream(thread, is_written=self._streams_made < fmt.MAX_THREADS or not thread)

    def forget_threads(self, keeping: Collection[int]) -> None:
        """Call it on the thread that flushes. A stream that was made a moment ago may not be in `keeping` yet."""
        for thread, stream in self._streams.copy().items():
            if thread and thread not in keeping and stream.is_idle:
                self._streams.pop(thread).before_drain = bool  # or the two would wait for the job's collector

    def note(self, note: facts.Fact | Callable[[], facts.Fact]) -> None:
        """Queue a note. A function is called while flushing, so it may read files."""
        if len(self._notes) < BUFFER_NOTES:
            self._notes.append(note)
        else:
            self.stream(0).dropped += 1

    def flush(self, *, last: bool = False) -> None:
        """After an OSError it may be called again: it goes on from the byte at which the write failed."""
        if self._is_created:
            self._finish_write()
        if self.segment != self._open_segment:
            self._open_segment, self._is_created, self._written = self.segment, False, 0
        self._append()
        self._unwritten = self.drain(last=last)
        self._append()

    def _finish_write(self) -> None:
        try:
            self._append()
        except FileNotFoundError:
            if self.segment == self._open_segment:
                raise
            self._unwritten = b""  # the disk failed for so long that a summary has replaced the segment
            self.stream(0).dropped += 1

    def _append(self) -> None:
        if not self._unwritten:
            return
        path = segments.name_of(self.path.removesuffix(fmt.SUFFIX), self._open_segment)
        header = fmt.file_header(self.origin, fmt.VERSION if self._open_segment else 1)
        data = self._unwritten if self._written else header + self._unwritten
        # Opened each time: a kept descriptor could be closed or reused by the job, and bucket mounts publish on close.
        creating = 0 if self._is_created else os.O_CREAT | os.O_EXCL
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | creating | getattr(os, "O_BINARY", 0), 0o666)
        self._is_created = True
        try:
            # A network file system may report a failure only on closing, so the file says how much of it arrived.
            arrived = os.fstat(descriptor).st_size - self._written
            if arrived < 0:
                raise OSError(errno.EIO, "the file was cut short")
            pending = memoryview(data)[arrived:]
            while pending:
                pending = pending[os.write(descriptor, pending) :]
        finally:
            os.close(descriptor)
        self._written, self._unwritten = self._written + len(data), b""

    def drain(self, *, last: bool = False) -> bytes:
        """Everything recorded since the last call, as blocks."""
        streams = list(self._streams.values())
        payloads = {stream.thread: stream.drain() for stream in streams}
        self._note_gap(streams)
        rows = [fmt.block(kind, thread, payload) for thread, own in payloads.items() for kind, payload in own.items()]
        # Notes are taken after the rows and written before them, so no row names a note that is not there yet.
        ending = [fmt.block(fmt.END, 0, b"")] if last else []
        data = b"".join([*self._drain_notes(), *rows, *ending])
        self.size += len(data)
        return data

    def _note_gap(self, streams: list[Stream]) -> None:
        since, self._drained_at = self._drained_at, time.monotonic_ns()
        dropped = 0
        for stream in streams:
            dropped, stream.dropped = dropped + stream.dropped, 0
        if dropped:
            self._notes.append(notes.Gap(since, self._drained_at, dropped))

    def _drain_notes(self) -> list[bytes]:
        blocks, payload = [], bytearray()
        with contextlib.suppress(IndexError):
            while True:
                note = self._notes.popleft()
                payload += notes.encode(masked(note() if callable(note) else note))
                if len(payload) > BUFFER_BYTES:
                    blocks.append(fmt.block(fmt.NOTES, 0, bytes(payload)))
                    payload.clear()
        return [*blocks, fmt.block(fmt.NOTES, 0, bytes(payload))] if payload else blocks
