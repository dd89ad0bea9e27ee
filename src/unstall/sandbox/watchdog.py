"""Ends the sandbox's processes and removes its files. A process of its own does it if unstall is killed.

That process runs this file as a script. It reads the command's process id, and then waits for its input to end.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

_PATIENCE_S = 10
_POLL_S = 0.01


@contextlib.contextmanager
def watching(scratch: str, temporary: Sequence[str]) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with the command's process id."""
    path = [*filter(os.path.isabs, sys.path)]  # without the working folder, whose modules are the user's
    start = f"import sys, runpy; sys.path[:] = {path!r}; runpy.run_path({__file__!r}, run_name='__main__')"
    command = [sys.executable, "-I", "-S", "-c", start, scratch, *temporary]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        assert process.stdin is not None
        pipe = process.stdin.fileno()
        try:
            yield lambda pid: os.write(pipe, b"%d" % pid)
        finally:
            remove_folder(scratch)
            process.kill()


def end_processes(scratch: str, leader: int | None) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while (members := _members(scratch, leader)) and time.monotonic() < deadline:
        # All are stopped first, so that none reacts to another's death.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in members:
                with contextlib.suppress(psutil.Error):
                    end(process)
        time.sleep(_POLL_S)


def _members(scratch: str, leader: int | None) -> list[psutil.Process]:
    """The session alone would miss torchrun's ranks and daemons, which start their own."""
    members: list[psutil.Process] = []
    children: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1:
                continue
            children.setdefault(process.ppid(), []).append(process)
            if os.getsid(pid) == leader or os.path.basename(scratch) in process.environ().get("UNSTALL_SANDBOX", ""):
                members.append(process)
    for process in members:
        members += children.pop(process.pid, [])
    return members


def remove_folder(folder: str) -> None:
    """An overlay's work folder has no permissions at all, and the script's folders may be read-only."""
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    said = sys.stdin.read()
    end_processes(sys.argv[1], int(said) if said else None)
    for each in sys.argv[1:]:
        remove_folder(each)
