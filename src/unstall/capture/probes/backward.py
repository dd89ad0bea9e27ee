"""Backward passes, however they are started."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from unstall.capture.guard import Arguments, Keywords, Probe
from unstall.capture.recorder import Recorder
from unstall.capture.track import GOES_ON, TOP_LEVEL, Track
from unstall.store.tables import Activity

_INSIDE_FORWARD = frozenset({Activity.FORWARD, Activity.LOSS, Activity.UPDATE})


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    local = recorder.local

    def before(_args: Arguments, _kwargs: Keywords) -> tuple[Track, int] | None:
        track = local.track
        if track is None:
            if torch._C._current_graph_task_id() != -1:  # a reentrant pass, on a thread of the engine's
                return None
            track = recorder.track()
        if track.activity not in TOP_LEVEL:
            return track.enter(Activity.BACKWARD) if track.activity in _INSIDE_FORWARD else None
        session, since, had_forward = recorder.session, track.since, not track.steps.needs_opener()
        session.trainer = track
        if not had_forward and track.steps.model_called(_calling_site(), evaluating=False):
            session.begin_step(track, evaluating=False)
        elif track.device is None and track.steps.count == 1:  # the first forward pass may have been the first use
            recorder.find_device(track, None)
        token = track.enter(Activity.BACKWARD)
        if token[1] == Activity.OTHER:  # plain tensor code led here: a loss, or the whole model
            track.spent[Activity.LOSS if had_forward else Activity.FORWARD] += track.since - since
        return token

    def after(token: tuple[Track, int], _result: object, _error: object) -> None:
        track, outer = token
        track.enter(outer, GOES_ON)
        if outer in TOP_LEVEL:
            track.steps.backward_ended()

    probe.hook(torch.autograd, "_engine_run_backward", before, after)


def _calling_site() -> tuple[int, int] | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "unstall.")):
        frame = frame.f_back
    return (id(frame.f_code), frame.f_lasti) if frame else None
