"""Children of multiprocessing, which skip `atexit`, and loader workers among them."""

from __future__ import annotations

import multiprocessing.process
import os
import sys
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.store import notes
from unstall.timeline.codes import Activity, Stage


def sample_from_the_start(recorder: Recorder) -> None:
    """A spawned child may turn out to be a worker, whose imports and unpickling the training process is waiting for."""
    if "--multiprocessing-fork" in sys.orig_argv:
        recorder.session.add_track().stage = Stage.START


def pause_around_forks(recorder: Recorder, guard: Guard) -> None:
    """From Python 3.12 on, forking beside other threads gives a warning.

    Python counts them after it has run the fork handlers, so ours can start again only once fork returns.
    """

    def pause(_args: Arguments, _kwargs: Keywords) -> bool:
        recorder.pause()
        return True

    for name in ("fork", "forkpty"):
        if sys.version_info >= (3, 12) and hasattr(os, name):
            guard.hook(os, name, pause, lambda *_: recorder.resume())


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def on_start(args: Arguments, _: Keywords) -> bool:
        if getattr(getattr(args[0], "_target", None), "__name__", None) == "_worker_loop":
            session = recorder.session
            session.is_worker = True
            session.writer.note(notes.Worker())
            track = session.training = recorder.track()
            track.is_worker, track.activity, track.stage = True, Activity.NEXT, Stage.START
        elif recorder.open_session is None:
            recorder.discard_session()
        return True

    def on_loop_end(_token: object, _result: object, _error: object) -> None:
        track = recorder.local.track
        if track is not None and track.is_worker:
            track.stage = Stage.EXIT

    for name in ("execv", "execve"):  # the others call these
        guard.hook(os, name, lambda *_: recorder.flush_now())
        if getattr(os, name).__wrapped__ in os.supports_fd:
            guard.replace(os, "supports_fd", os.supports_fd | {getattr(os, name)})
    process = multiprocessing.process.BaseProcess
    guard.hook(process, "_bootstrap", on_start, lambda *_: recorder.close())
    guard.hook(process, "run", lambda *_: True, on_loop_end)
