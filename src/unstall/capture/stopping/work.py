"""Finds what a stopped rank's threads and child processes still have under way, and how long to wait for it.

A *task* was started by the loop, as a save or an upload is, and will end. A *service* was there before, and may not.
"""

from __future__ import annotations

import contextlib
import dis
import io
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FrameType

from unstall.capture.state.stacks import is_users

# How long each may go without moving PROGRESS_BYTES before it is ended. A known save is never ended.
TASK_QUIET_S = 40.0
SERVICE_QUIET_S = 10.0
SERVICE_LONGEST_S = 120.0
PROGRESS_BYTES = 1 << 20

# Each is the start of `module.function(`.
_SAVING = (
    *("torch.serialization.save", "torch.jit._serialization.save", "torch.jit._script.save", "torch.jit._trace."),
    *("torch.onnx.", "torch.export.", "torch.distributed.checkpoint.filesystem."),
    *("torch.distributed.checkpoint.state_dict_saver.", "safetensors.torch.save", "safetensors.numpy.save"),
    "torch.distributed.checkpoint._async_process_executor._execute_save",
    *("numpy.save", "numpy.lib.npyio.save", "numpy.lib._npyio_impl.save", "joblib.numpy_pickle.dump", "json.dump("),
    *(
        "shutil.copyfile(",
        "shutil.copytree",
        "shutil.move",
        "shutil.make_archive",
        "transformers.modeling_utils.save_pretrained",
    ),
)
_WAITING_FOR_WORK = (
    *("threading.wait", "threading.acquire", "threading.join", "threading._wait_for_tstate_lock", "queue.get"),
    *("concurrent.futures.thread._worker", "multiprocessing.", "selectors.select", "socket.accept"),
    "logging.handlers.dequeue",
)
_RUNNING_A_TASK = ("subprocess.", "concurrent.futures.thread.run")
# Parts of the names of the kernel functions in which a thread sleeps.
_ON_A_PIPE = ("pipe_read", "pipe_wait")
_ON_ITS_PARENT = (*_ON_A_PIPE, "futex", "unix_stream", "wait_for_more_packets")
_ON_A_TIMER = ("nanosleep",) if sys.version_info >= (3, 11) else ("nanosleep", "select", "poll_schedule")


@dataclass(frozen=True)
class Pending:
    name: str
    is_task: bool
    moved: int  # bytes
    is_saving: bool = False


class Patience:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._started = self._moved_at = now()
        self._moved = 0

    def lasts(self, pending: Collection[Pending]) -> bool:
        now, moved = self._now(), sum(each.moved for each in pending)
        if abs(moved - self._moved) >= PROGRESS_BYTES:
            self._moved, self._moved_at = moved, now
        if any(each.is_saving for each in pending):
            return True
        if any(each.is_task for each in pending):
            return now - self._moved_at < TASK_QUIET_S
        return bool(pending) and now - self._moved_at < SERVICE_QUIET_S and now - self._started < SERVICE_LONGEST_S


class Work:
    def __init__(self) -> None:
        self._service_threads: dict[threading.Thread, object] = {}  # each with the place where it stood
        self._services: Collection[int] = ()
        self._cpu: dict[int, int] = {}

    def loop_begins(self) -> None:
        self._service_threads = {thread: _place_of(frame) for thread, frame in _other_threads()}
        self._services = descendants()

    def tasks(self) -> list[int]:
        return [pid for pid in descendants() if pid not in self._services]

    def threads(self) -> list[Pending]:
        pending = []
        for thread, frame in _other_threads():
            calls, tid, saving = _calls(frame), thread.native_id or 0, is_saving(frame)
            is_task = any(call.startswith(_RUNNING_A_TASK) for call in calls)
            is_waiting = calls[0].startswith(_WAITING_FOR_WORK) or _sleeps_in(tid, _ON_A_PIPE)
            if not saving and is_waiting and not any(call.startswith("subprocess.") for call in calls):
                continue
            is_task = is_task or thread not in self._service_threads or (_has_file_open(frame) and _is_jobs(frame))
            if saving or is_task or (_is_jobs(frame) and not self._is_between_repeats(thread, frame)):
                pending.append(Pending(f"thread {thread.name}", is_task, bytes_moved(tid, is_task), saving))
        return pending

    def threads_left(self) -> list[str]:
        """The names of those that are at work or are the job's own."""
        own = (each for each, frame in _other_threads() if _is_jobs(frame) or isinstance(each, threading.Timer))
        return [*(each.name for each in self.threads()), *(f"thread {each.name}" for each in own)]

    def processes(self, leaving_out: Collection[int]) -> list[Pending]:
        """The others wait for input, perhaps for the end of a pipe from this process: the launcher sees to those."""
        pending = []
        for pid in descendants(leaving_out):
            stat = _stat(pid) or ["Z", *"0" * 12]
            cpu, before = int(stat[11]) + int(stat[12]), self._cpu.get(pid)
            self._cpu[pid] = cpu
            if stat[0] != "Z" and (stat[0] in "RD" or cpu != before or _sleeps_in(pid, _ON_A_TIMER)):
                is_task = pid not in self._services
                pending.append(Pending(_read(pid, "comm").strip(), is_task, bytes_moved(pid, is_task)))
        return pending

    def _is_between_repeats(self, thread: threading.Thread, frame: FrameType) -> bool:
        """Like a heartbeat or an autosave, it sleeps in a loop where it slept before. Its next round comes too late."""
        jumps = (each for each in dis.get_instructions(frame.f_code) if each.opcode in (*dis.hasjrel, *dis.hasjabs))
        return (
            self._service_threads[thread] == _place_of(frame)
            and _sleeps_in(thread.native_id or 0, _ON_A_TIMER)
            and any(jump.argval <= frame.f_lasti < jump.offset for jump in jumps)
        )


def is_saving(frame: FrameType | None) -> bool:
    return frame is not None and any(call.startswith(_SAVING) for call in _calls(frame))


def any_thread_is_saving() -> bool:
    return any(is_saving(frame) for _, frame in _other_threads())


def waits_for_its_parent(pid: int) -> bool:
    return _sleeps_in(pid, _ON_ITS_PARENT)


def bytes_moved(pid: int, reads: bool) -> int:
    """By a process or a thread. An upload shows only in what it reads, but so does a service that polls."""
    is_own_thread = os.path.exists(f"/proc/self/task/{pid}")
    words = _read(f"self/task/{pid}" if is_own_thread else pid, "io").split()
    return int(words[3]) + reads * int(words[1]) if words else 0


def descendants(leaving_out: Collection[int] = ()) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if name.isdecimal() and int(name) not in leaving_out and (stat := _stat(int(name))):
            children.setdefault(int(stat[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.get(pid, [])
    return found[1:]


def ancestors() -> list[int]:
    """The nearest first."""
    found = [os.getppid()]
    while (stat := _stat(found[-1])) and int(stat[1]):
        found.append(int(stat[1]))
    return found


def _other_threads() -> list[tuple[threading.Thread, FrameType]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return [(thread, frames[thread.ident]) for thread in threading.enumerate() if thread.ident in frames]


def _calls(frame: FrameType) -> list[str]:
    """The innermost first."""
    return [f"{each.f_globals.get('__name__')}.{each.f_code.co_name}(" for each, _ in traceback.walk_stack(frame)]


def _place_of(frame: FrameType) -> object:
    return frame.f_code, frame.f_lasti


def _is_jobs(frame: FrameType) -> bool:
    return any(is_users(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame))


def _has_file_open(frame: FrameType) -> bool:
    values = (value for each, _ in traceback.walk_stack(frame) for value in list(each.f_locals.values()))
    files = (value for value in values if type(value) in (io.BufferedWriter, io.FileIO, io.TextIOWrapper))
    return any(not file.closed and getattr(file, "mode", "r")[0] in "wx" for file in files)


def _sleeps_in(pid: int, functions: tuple[str, ...]) -> bool:
    function = _read(pid, "wchan")
    return any(part in function for part in functions)


def _stat(pid: int) -> list[str]:
    """The fields from the state on."""
    return _read(pid, "stat").rpartition(") ")[2].split()


def _read(pid: int | str, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return file.read()
    return ""
