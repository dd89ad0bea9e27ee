"""Ends a process where it stands. An exception would run the job's `finally` blocks, which often save a model."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from unstall.capture.hooking.guard import say
from unstall.capture.options import RUN_VARIABLE
from unstall.capture.stopping import cleanup, work
from unstall.capture.stopping.limit import Limit
from unstall.masking import mask_message
from unstall.store import stops

POLL_S = 0.1
QUIET_POLLS = 2  # in a row, since work passes from one thread or process to the next
SAY_AFTER_S = 2.0
# With no launcher above it, a rank gives the one on another host this long to end the shell around the job.
LINGER_S = 3.0
_DEADLY = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGCHLD")


def halt_rank(limit: Limit, close_recording: Callable[[], object]) -> NoReturn:
    """It stays alive until it is killed, since the other ranks and whatever started it would react to its exit."""
    try:
        _attempt(
            _silence_the_job,
            lambda: limit.tell(stops.FINISHING),
            limit.announce,
            close_recording,
            sys.stdout.flush if sys.stdout else bool,
            lambda: _let_work_finish(limit),
            lambda: limit.distant.wait_until_stopped(work.TASK_QUIET_S, lambda: _pause(limit)),
            cleanup.flush_output,
            cleanup.remove_semaphores,
            lambda: _let_saves_finish(limit),
        )
        _await_the_end(limit)
    finally:
        os._exit(0)


def halt_driver(frame: FrameType | None) -> None:
    """For any other Python of the job's, which the launcher's signal has found in `frame`."""
    if work.is_saving(frame):
        saver = next(each for each, _ in traceback.walk_stack(frame) if not work.is_saving(each.f_back))
        sys.setprofile(lambda at, event, _: halt_driver(None) if (at, event) == (saver, "return") else None)
        return
    try:
        _attempt(_silence_the_job, _let_saves_finish, cleanup.flush_output, cleanup.remove_semaphores)
    finally:
        os._exit(0)


def _attempt(*parts: Callable[[], object]) -> None:
    for part in parts:
        try:
            part()
        except Exception as error:  # noqa: BLE001
            say(f"a part of stopping the job failed ({type(error).__name__}: {mask_message(str(error))})")


def _silence_the_job() -> None:
    """No finalizer or signal handler of the job's runs from here on. Ctrl-C still ends the process."""
    gc.disable()
    deadly = [getattr(signal, name, None) for name in _DEADLY]
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            with contextlib.suppress(ValueError):  # only the main thread may
                signal.signal(number, signal.SIG_DFL if number in deadly else lambda *_: None)


def _let_work_finish(limit: Limit) -> None:
    assert limit.rank is not None
    rank, iterators = limit.rank, cleanup.loader_iterators()
    workers = {worker.pid for iterator in iterators for worker in iterator._workers}
    patience, say_at, quiet = work.Patience(), time.monotonic() + SAY_AFTER_S, 0
    while quiet < QUIET_POLLS:
        _pause(limit)
        with contextlib.suppress(RuntimeError):  # the store may have gone
            limit.distant.report_progress()
        ranks = {each.pid for each in stops.read_ranks(limit.options.folder) if each.host == rank.host}
        pending = limit.work.threads() + limit.work.processes(workers | ranks - {rank.pid})
        quiet = 0 if patience.lasts(pending) else quiet + 1
        if pending and time.monotonic() > say_at:
            say(f"stopping once these have finished (Ctrl-C ends them): {', '.join(each.name for each in pending)}")
            say_at = float("inf")
    for iterator in iterators:
        iterator._shutdown_workers()
    idle = {child.pid or 0: child.name for child in multiprocessing.active_children()}
    rank.idle = [pid for pid in idle if pid not in ranks and work.waits_for_its_parent(pid)]
    rank.ended = limit.work.threads_left() + [f"process {idle[pid]}" for pid in rank.idle]
    rank.tasks = limit.work.tasks()


def _let_saves_finish(limit: Limit | None = None) -> None:
    while work.any_thread_is_saving():
        _pause(limit)


def _pause(limit: Limit | None) -> None:
    time.sleep(POLL_S)
    if limit is not None:
        limit.tell()  # or the launcher would take this process for stuck


def _await_the_end(limit: Limit) -> None:
    host, _, pid = (limit.options.launcher or ":0").rpartition(":")
    assert limit.rank is not None
    limit.rank.awaits_launcher = host == limit.rank.host and int(pid) in work.ancestors()
    if limit.tell(stops.STOPPED) and limit.announce() and limit.rank.awaits_launcher:
        _freeze_until_exit_of(int(pid))
    stragglers = stops.Stragglers(work.TASK_QUIET_S)
    while stragglers.are_awaited(stops.read_ranks(limit.options.folder)):
        time.sleep(POLL_S)
    time.sleep(LINGER_S)
    _end_what_started_us(limit.options.folder)


def _freeze_until_exit_of(pid: int) -> None:
    """The call keeps the GIL, so no Python thread can begin a save. Native threads go on serving the other ranks."""
    with contextlib.suppress(AttributeError, OSError):  # before Linux 5.3
        watched, poll = (ctypes.c_int * 2)(os.pidfd_open(pid), select.POLLIN), ctypes.PyDLL(None).poll
        while poll(watched, 1, -1) < 1:
            pass
    while pid in work.ancestors():
        time.sleep(POLL_S)


def _end_what_started_us(folder: str) -> None:
    """The shells and drivers around a rank that no launcher can reach, as on another host under srun."""
    mark, outer = os.fsencode(f"{RUN_VARIABLE}={folder}"), []
    with contextlib.suppress(OSError):
        for pid in work.ancestors():
            with open(f"/proc/{pid}/environ", "rb") as variables:
                if mark not in variables.read().split(b"\0"):
                    break
            outer.append(pid)
    for pid in reversed(outer):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
