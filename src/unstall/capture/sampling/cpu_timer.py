"""Interrupts the main thread after each slice of its own CPU time.

A sampling thread cannot see code that holds the GIL in short bursts, and a wall-clock signal cuts C sleeps short.
A thread that is asleep uses no CPU, so this timer never fires in one.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from unstall.capture.sampling.threads import IS_LINUX, ThreadHandle

_SIGEV_THREAD_ID = 4


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_byte * 64),
    )


@functools.cache
def _librt() -> Any:
    for name in (None, "librt.so.1"):
        try:
            library = ctypes.PyDLL(name)
        except OSError:
            continue
        if hasattr(library, "timer_create"):
            return library
    return None


class CpuTimer:
    """It uses SIGURG, which is ignored by default: a stray one cannot kill the job, even after exec or at exit."""

    def __init__(self, on_slice: Callable[[FrameType | None], object]) -> None:
        self._on_slice = on_slice
        self._timer: ctypes.c_void_p | None = None
        self._handler = self._handle

    @property
    def is_running(self) -> bool:
        if self._timer is not None and signal.getsignal(signal.SIGURG) is not self._handler:
            self.stop()  # the job has taken the signal
        return self._timer is not None

    def start(self, main_thread: ThreadHandle, slice_ns: int) -> None:
        """Call on the main thread. Does nothing where the system has no such timer or the job uses the signal."""
        if not IS_LINUX or _librt() is None or signal.getsignal(signal.SIGURG) != signal.SIG_DFL or _has_wakeup_fd():
            return
        timer = ctypes.c_void_p()
        event = _SignalEvent(None, signal.SIGURG, _SIGEV_THREAD_ID, main_thread.native_id)
        if _librt().timer_create(main_thread.cpu_clock, ctypes.byref(event), ctypes.byref(timer)) == 0:
            signal.signal(signal.SIGURG, self._handler)
            signal.siginterrupt(signal.SIGURG, False)
            self._timer = timer
            self.set_slice(slice_ns)

    def set_slice(self, slice_ns: int) -> None:
        if (timer := self._timer) is not None:
            _librt().timer_settime(timer, 0, (ctypes.c_long * 4)(0, slice_ns, 0, slice_ns), None)

    def stop(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            _librt().timer_delete(timer)

    def release_signal(self) -> None:
        """Call on the main thread, after `stop` or in a forked child, which inherits the handler but no timer."""
        self._timer = None
        if IS_LINUX and signal.getsignal(signal.SIGURG) is self._handler:
            signal.signal(signal.SIGURG, signal.SIG_DFL)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        try:
            if _has_wakeup_fd():
                self.stop()
            elif self._timer is not None:
                self._on_slice(frame)
        except RecursionError:  # the job is close to the limit, and this runs on top of its stack
            pass


def _has_wakeup_fd() -> bool:
    """An event loop that listens for signals would have its pipe filled by ours."""
    descriptor = signal.set_wakeup_fd(-1)
    if descriptor != -1:
        with contextlib.suppress(OSError, ValueError):  # the job has closed it
            signal.set_wakeup_fd(descriptor)
    return descriptor != -1
