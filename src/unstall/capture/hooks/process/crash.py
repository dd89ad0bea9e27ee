"""The exception that ended a recorded process. The job's own `sys.excepthook` is left alone."""

from __future__ import annotations

import atexit
import multiprocessing.process
import sys
import time
import traceback
from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.stacks import MAX_DEPTH, is_ours
from unstall.store import notes

# Masking needs whole words and quotes, so a longer line is left out and not cut.
LONGEST_MESSAGE = 2000


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    earlier = getattr(sys, "last_value", None)

    @guard.guarded
    def at_exit() -> None:
        # Python keeps the exception that it printed. At a prompt, that one ended nothing.
        if (error := getattr(sys, "last_value", None)) is not earlier and not hasattr(sys, "ps1"):
            note_crash(recorder, error)

    atexit.register(at_exit)  # so it runs before the recording is closed, which was registered earlier
    guard.on_removal(lambda: atexit.unregister(at_exit))
    process = multiprocessing.process.BaseProcess  # its children skip `atexit`
    guard.hook(process, "run", lambda *_: True, lambda _token, _result, error: note_crash(recorder, error))


def note_crash(recorder: Recorder, error: BaseException | None) -> None:
    if isinstance(error, SystemExit):  # torch.multiprocessing.spawn turns a rank's exception into one
        error = error.__context__ if error.code else None
    session = recorder.open_session
    if error is None or session is None or session.is_worker:
        return
    frames = ((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
    lines = [(code.co_filename, line or 0, code.co_name) for code, line in frames if not is_ours(code.co_filename)]
    stack = session.stacks.number(tuple(reversed(lines[-MAX_DEPTH:])))
    session.writer.note(notes.Crash(type(error).__name__, stack, _message_of(error), time.time()))


def _message_of(error: BaseException) -> str:
    """Its first line. It comes through `traceback`, which copes with a `__str__` that raises."""
    lines = str(traceback.TracebackException(type(error), error, None, limit=0)).strip().splitlines()
    return lines[0] if lines and len(lines[0]) <= LONGEST_MESSAGE else ""
