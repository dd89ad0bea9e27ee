"""What a process reads, and what its fetches are blocked on."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import threading
from time import monotonic_ns
from types import ModuleType
from typing import Any

from unstall.capture.sampling.blockers import STORAGE_KINDS, blocker_of, is_in_read
from unstall.capture.sampling.threads import ThreadHandle
from unstall.capture.state.track import Track
from unstall.store.tables import BLOCKED_ON, READS
from unstall.store.writer import Writer
from unstall.timeline.codes import UNKNOWN, Stage
from unstall.timeline.facts import Blocker, ReadsFrom

LOOK_AT_EVERY = 4  # of the samples that find a fetch blocked
MAX_HELPERS = 16
# Counting opens needs an audit hook, which slows Python a little and cannot be removed. So only a worker gets one,
# and only once it has been found blocked this often.
BLOCKED_BEFORE_COUNTING = 8
_LOOK_AT_DESCRIPTORS_EVERY = 256  # of those samples
_MOST_DESCRIPTORS = 1024
_NOT_DATA = ("/proc/", "/sys/", "/dev/", "/memfd:")
_CODE = (".py", ".pyc", ".so")


class Reads:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._blocked = 0
        self._numbers: dict[Blocker, int] = {}
        self._opens = UNKNOWN
        self._sources = ReadsFrom(files=False, streams=False)
        self._modules: set[str] | None = None
        self._left_out = self._written = 0  # bytes
        self._read_by_ours: dict[int, int] = {}  # bytes, by thread

    def found_blocked(self, track: Track) -> None:
        thread = track.thread
        self._blocked += 1
        if track.is_worker and self._blocked == 1 and (totals := self._totals()):
            self._left_out += max(0, totals[0] - self._written)  # what it read while starting, since its last row
        if track.is_worker and self._blocked == BLOCKED_BEFORE_COUNTING:
            self._count_opens_of(track)
        if self._blocked % LOOK_AT_EVERY:
            return
        self._count_own_reads()
        if self._blocked % _LOOK_AT_DESCRIPTORS_EVERY == LOOK_AT_EVERY and not self._sources.files:
            self._found(files=_holds_a_data_file())
        if (blocker := blocker_of(thread)) is None:
            return
        self._found(streams=blocker.kind == "socket" and _reads_socket_as_a_file(thread))
        if blocker.kind in ("lock", "sleep"):  # it may be waiting for a thread that downloads
            blocker = _blocker_of_helpers(thread) or blocker
        if blocker not in self._numbers:
            self._numbers[blocker] = len(self._numbers)
            self._writer.note(blocker)
        self._writer.stream(0).add(BLOCKED_ON, monotonic_ns(), self._numbers[blocker])

    def write_totals(self) -> None:
        if totals := self._totals():
            self._written = totals[0]
            self._writer.stream(0).add(READS, monotonic_ns(), *totals, self._opens)

    def _totals(self) -> tuple[int, int] | None:
        self._count_own_reads()
        self._leave_out_imports()
        if not (counters := _counters("/proc/self/io")):
            return None
        read = counters["rchar:"] - self._left_out - sum(self._read_by_ours.copy().values())
        return max(0, read), counters["read_bytes:"]

    def _found(self, *, files: bool = False, streams: bool = False) -> None:
        sources = ReadsFrom(self._sources.files or files, self._sources.streams or streams)
        if sources != self._sources:
            self._sources = sources
            self._writer.note(sources)

    def _count_own_reads(self) -> None:
        """`threading` knows the job's threads, and not ours."""
        if all(each.ident != threading.get_ident() for each in threading.enumerate()):
            self._read_by_ours[threading.get_native_id()] = _counters("/proc/thread-self/io").get("rchar:", 0)

    def _leave_out_imports(self) -> None:
        if self._modules is None:
            self._modules = set(sys.modules.copy())
        elif len(sys.modules) != len(self._modules):
            modules = sys.modules.copy()
            new, self._modules = modules.keys() - self._modules, set(modules)
            self._left_out += sum(map(_size_of, {_files_of(modules[name]) for name in new}))

    def _count_opens_of(self, track: Track) -> None:
        def count(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and track.stage == Stage.FETCH and threading.get_ident() == track.thread.ident:
                path, _, flags = (*arguments, None, None, None)[:3]
                is_read = not isinstance(path, int) and not (isinstance(flags, int) and flags & os.O_WRONLY)
                self._opens += is_read and (not isinstance(path, str) or _is_data(path))

        self._opens = 0
        sys.addaudithook(count)
        self.write_totals()


def _counters(path: str) -> dict[str, int]:
    try:
        with open(path) as file:
            return {name: int(value) for name, value in map(str.split, file)}
    except OSError:
        return {}


def _files_of(module: object) -> tuple[str, ...]:
    """The files that it may have been loaded from. A lazy module must not be asked, or it would load."""
    names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
    paths = names.get("__cached__"), names.get("__file__")
    return tuple(path for path in paths if isinstance(path, str) and path.endswith((".py", ".pyc")))


def _size_of(paths: tuple[str, ...]) -> int:
    for path in paths:
        with contextlib.suppress(OSError):
            return os.path.getsize(path)
    return 0


def _is_data(path: str) -> bool:
    is_code = path.endswith(_CODE) or "__pycache__" in path
    return not is_code and (not path.startswith(_NOT_DATA) or path.startswith("/dev/shm/"))


def _holds_a_data_file() -> bool:
    """One that is open for reading, as an HDF5 file or an archive stays. Only /proc is read, never the file."""
    with contextlib.suppress(OSError):
        for number in os.listdir("/proc/self/fd")[:_MOST_DESCRIPTORS]:
            with contextlib.suppress(OSError):
                link = f"/proc/self/fd/{number}"
                path, is_readable = os.readlink(link), os.lstat(link).st_mode & stat.S_IRUSR
                if is_readable and path.startswith("/") and _is_data(path) and not path.endswith(" (deleted)"):
                    return True
    return False


def _reads_socket_as_a_file(thread: ThreadHandle) -> bool:
    """The kernel does not count `recv()`, but TLS and multiprocessing's connections use `read()`."""
    frame = sys._current_frames().get(thread.ident)
    return is_in_read(thread) or (frame is not None and frame.f_code.co_filename.endswith("ssl.py"))


def _blocker_of_helpers(thread: ThreadHandle) -> Blocker | None:
    helpers = (each for each in threading.enumerate()[:MAX_HELPERS] if each.ident != thread.ident)
    blockers = (blocker_of(ThreadHandle(each.ident or 0, each.native_id or 0)) for each in helpers)
    return next((blocker for blocker in blockers if blocker is not None and blocker.kind in STORAGE_KINDS), None)
