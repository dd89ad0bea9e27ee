"""Autograd's anomaly detection, and the lines that turned it on."""

from __future__ import annotations

import sys
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.stacks import Lines, lines_of
from unstall.store import notes


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    turned_on_at: Lines = ()
    noted_in: Session | None = None

    def note_if_on(*_: object) -> None:
        nonlocal noted_in
        session = recorder.open_session
        if session is not None and session is not noted_in and torch.is_anomaly_enabled():
            noted_in = session
            session.writer.note(notes.AnomalyDetection(session.stacks.number(turned_on_at)))

    def before(_args: Arguments, _kwargs: Keywords) -> bool | None:
        return None if torch.is_anomaly_enabled() or noted_in is not None else True

    def after(*_: object) -> None:
        nonlocal turned_on_at
        if torch.is_anomaly_enabled():
            turned_on_at = lines_of(sys._getframe())
            note_if_on()

    guard.hook(torch.autograd.set_detect_anomaly, "__init__", before, after)
    guard.hook(torch.autograd.detect_anomaly, "__enter__", before, after)
    recorder.on_checked_step.append(guard.guarded(note_if_on))
