"""Lets signals reach a launched job once, as they would with no launcher in between."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_WITNESS_ANSWERS_IN_S = 0.15
# It prints the number of each signal that it gets. Its standard input holds the job's pid, and ends only if we die.
_WITNESS = """
import os, signal, sys
numbers = [int(number) for number in sys.argv[1:]]
for number in numbers:
    signal.signal(number, lambda number, frame: os.write(1, bytes([number])))
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
if job := sys.stdin.read():
    os.kill(int(job), signal.SIGKILL)
"""


class SignalRelay:
    """A terminal or a scheduler signals the whole process group, job included; `kill PID` signals only us.

    Nothing in the signal says which it was, so a witness process sits in the group. What it did not get, we pass on.
    SIGKILL leaves us no time for that, so the witness passes it on.
    """

    def __init__(self) -> None:
        numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        # What was ignored (nohup) must stay so, to be inherited.
        self._numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._received: deque[int] = deque()
        self._previous: dict[int, Any] = {}
        self._witness: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> SignalRelay:
        for number in self._numbers:
            self._previous[number] = signal.signal(number, lambda number, _: self._received.append(number))
        if os.name == "posix":
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
            try:
                command = [sys.executable, "-I", "-S", "-c", _WITNESS, *(str(int(n)) for n in self._numbers)]
                self._witness = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self

    def __exit__(self, *_: object) -> None:
        if self._witness is not None:
            self._witness.kill()
            self._witness.communicate()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def tie(self, pid: int) -> None:
        """If this process is killed, so is that one."""
        if self._witness is not None and self._witness.stdin is not None:
            with contextlib.suppress(OSError):
                self._witness.stdin.write(str(pid).encode())

    def relay(self, send: Callable[[int], object]) -> bool:
        """Whether there was any signal."""
        if not self._received:
            return False
        numbers = [self._received.popleft() for _ in range(len(self._received))]
        for number in set(numbers) - self._witnessed(set(numbers)):
            with contextlib.suppress(OSError, ValueError):
                send(number)
        return True

    def _witnessed(self, awaited: set[int]) -> set[int]:
        if self._witness is None or self._witness.stdout is None:
            return {signal.SIGINT}
        seen: set[int] = set()
        deadline = time.monotonic() + _WITNESS_ANSWERS_IN_S
        while not awaited <= seen and select.select([self._witness.stdout], [], [], _until(deadline))[0]:
            if not (numbers := self._witness.stdout.read(64)):
                break
            seen.update(numbers)
        return seen


@contextlib.contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Turns the signals that would end us at once into an exit that cleans up first."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if on_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def exit_like(code: int) -> NoReturn:
    """End this process as the job ended. A shell treats death by a signal differently from any exit code."""
    if code < 0:
        sys.stdout.flush()
        sys.stderr.flush()
        with contextlib.suppress(ImportError, OSError, ValueError):
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's core dump must not be replaced by ours
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)


def _until(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())
