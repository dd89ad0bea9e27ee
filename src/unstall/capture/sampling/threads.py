"""What the system knows about a thread of this process. What it does not know is NaN or None."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
import threading
import time

IS_LINUX = sys.platform == "linux"
_SYMBOL_INFO = ctypes.c_char_p * 4  # Dl_info: file name, file base, symbol name, symbol address


@functools.cache
def libc() -> ctypes.PyDLL:
    """The C library, called with the GIL held: `os.read` would give it away, and wait to get it back."""
    library = ctypes.PyDLL(None)
    library.pread.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long]
    return library


class ThreadHandle:
    def __init__(self, ident: int, native_id: int) -> None:
        self.ident = ident
        self.native_id = native_id
        # Linux's encoding of a thread's CPU clock. Unlike pthread_getcpuclockid, it is safe after the thread's end.
        self.cpu_clock = (~native_id << 3) | 6
        self._schedstat: int | None = None

    @classmethod
    def current(cls) -> ThreadHandle:
        return cls(threading.get_ident(), threading.get_native_id())

    def cpu_ns(self) -> float:
        try:
            return time.clock_gettime_ns(self.cpu_clock) if IS_LINUX else math.nan
        except OSError:
            return math.nan

    def run_queue_ns(self) -> float:
        """The time that the thread has spent runnable but not running."""
        if self._schedstat is None:
            self._schedstat = self._open("schedstat")
        fields = _read(self._schedstat).split()
        return int(fields[1]) if len(fields) == 3 and fields[1].isdigit() else math.nan

    def resident_pages(self) -> int | None:
        """Of the whole process."""
        fields = self._read_once("statm").split()
        return int(fields[1]) if len(fields) > 1 else None

    def is_asleep(self) -> bool | None:
        state = self._read_once("stat").rpartition(b") ")[2][:1]
        return state in b"SD" if state else None

    def system_call(self) -> list[bytes]:
        """The number of the call that the thread is blocked in, then its arguments."""
        return self._read_once("syscall").split()

    def is_waiting_for_gil(self) -> bool:
        """The GIL is the only futex inside the interpreter's static state; Python's locks are on the heap."""
        call = self.system_call()
        if len(call) < 4:
            return False
        info = _SYMBOL_INFO()
        return bool(libc().dladdr(ctypes.c_void_p(int(call[1], 16)), info)) and info[2] == b"_PyRuntime"

    def affinity(self) -> list[int] | None:
        try:
            return sorted(os.sched_getaffinity(self.native_id)) if IS_LINUX else None
        except OSError:
            return None

    def close(self) -> None:
        descriptor, self._schedstat = self._schedstat, -1
        # The job may have closed the descriptor and opened a file of its own under that number.
        if descriptor is not None and descriptor >= 0 and _path_of(descriptor).endswith("/schedstat"):
            os.close(descriptor)

    def _open(self, name: str) -> int:
        path = f"/proc/self/task/{self.native_id}/{name}".encode()
        return int(libc().open(path, os.O_RDONLY | os.O_CLOEXEC)) if IS_LINUX else -1

    def _read_once(self, name: str) -> bytes:
        descriptor = self._open(name)
        try:
            return _read(descriptor)
        finally:
            if descriptor >= 0:
                libc().close(descriptor)


_Buffer = ctypes.c_char * 128


def _read(descriptor: int) -> bytes:
    if descriptor < 0:
        return b""
    buffer = _Buffer()
    libc().pread(descriptor, buffer, 127, 0)
    return buffer.value


def _path_of(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""
