"""Backward passes, however they are started."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.shortcuts import with_shortcut
from unstall.capture.state.journal import NO_FORWARD_SEEN
from unstall.capture.state.steps import StepCounter, site_of
from unstall.capture.state.track import TOP_LEVEL, Track
from unstall.timeline.codes import Activity

_INSIDE_FORWARD = frozenset({Activity.FORWARD, Activity.LOSS, Activity.UPDATE})


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def begin(track: Track | None, args: Arguments, _kwargs: Keywords) -> int | None:
        if track is None:
            if torch._C._current_graph_task_id() != -1:  # a reentrant pass, on a thread of the engine's
                return None
            track = recorder.track()
        if track.activity not in TOP_LEVEL:
            return Activity.BACKWARD if track.activity in _INSIDE_FORWARD else None
        session, steps = recorder.session, track.steps
        session.training, needs_opener = track, steps.needs_opener()
        if needs_opener:
            track.journal.marks += 0, NO_FORWARD_SEEN
        if needs_opener and steps.model_called(_calling_site(), evaluating=False):
            session.begin_step(track, evaluating=False)
        if track.device is None:
            recorder.find_device_by_loss(track, args[0] if args else ())
        return Activity.BACKWARD

    def end(track: Track) -> None:
        if track.activity in TOP_LEVEL:
            track.steps.backward_ended()

    def hooking(original: Function) -> Function:
        full = guard.marking(original, begin, end)
        return with_shortcut(recorder, guard, original, full, Activity.BACKWARD, _admits, StepCounter.backward_ended)

    guard.wrap(torch.autograd, "_engine_run_backward", hooking)


def _admits(track: Track, _args: Arguments, _kwargs: Keywords) -> bool:
    return track.steps.awaits_backward and not track.steps.has_fresh_batch


def _calling_site() -> tuple[int, int] | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "unstall.")):
        frame = frame.f_back
    return site_of(frame) if frame else None
