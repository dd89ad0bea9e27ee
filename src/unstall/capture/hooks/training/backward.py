"""Backward passes, however they are started."""

from __future__ import annotations

import sys
from time import monotonic_ns
from types import FrameType
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.journal import NO_FORWARD_SEEN
from unstall.capture.state.steps import TOP_LEVEL, StepCounter, site_of
from unstall.capture.state.track import Track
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
        steps = track.steps
        needs_opener = not steps.awaits_backward or (steps.has_fresh_batch and steps.evaluating)  # no forward was seen
        if needs_opener or not track.next_check:
            recorder.session.training = track
            if needs_opener:
                track.journal.marks += monotonic_ns(), NO_FORWARD_SEEN
            if needs_opener and steps.model_called(_calling_site(), evaluating=False):
                recorder.begin_step(track, evaluating=False)
            if track.device is None or not track.next_check:
                recorder.find_device_by_loss(track, args[0] if args else ())
        return Activity.BACKWARD

    guard.mark(torch.autograd, "_engine_run_backward", begin, StepCounter.backward_ended)


def _calling_site() -> tuple[int, int] | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "unstall.")):
        frame = frame.f_back
    return site_of(frame) if frame else None
