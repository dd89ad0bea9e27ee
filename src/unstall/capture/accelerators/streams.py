"""Finds the other streams that a job computes on, and marks the model's waits for those that copy or communicate."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from unstall.capture.accelerators.backend import Backend
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.stacks import is_ours, is_users
from unstall.capture.state.track import Track, leave
from unstall.timeline.codes import USEFUL, Activity

_MOST_VALUES = 20_000
_CAN_WAIT = USEFUL | {Activity.OTHER}


def hook_streams(recorder: Recorder, guard: Guard, backend: Backend) -> None:
    def after_set(stream: Any, _result: object, error: BaseException | None) -> None:
        if error is None and (track := recorder.working_track()) is not None:
            add_stream(track, stream)

    def before_wait(args: Arguments, _: Keywords) -> tuple[Track, int] | None:
        track = recorder.working_track()
        if track is None or track.activity not in _CAN_WAIT or len(args) < 2:
            return None
        waiting = args[0].device_index, args[0].stream_id
        for device in (progress.device for progress in track.progress):
            if waiting == (device.index, device.stream.stream_id):
                activity = device.serving.get(getattr(args[1], "stream_id", -1))
                activity = Activity.COLLECTIVE if _is_called_by_distributed() else activity
                return None if activity is None else (track, track.enter(activity))
        return None

    for module in (backend.module, getattr(backend.torch, "accelerator", None)):
        if hasattr(module, "set_stream"):
            guard.hook(module, "set_stream", lambda args, _: args[0] if args else None, after_set)
    stream = getattr(backend.module, "Stream", backend.torch.Stream)
    if stream is not backend.torch.Stream:  # which is written in C, and takes no hooks
        for name in ("wait_stream", "wait_event"):
            guard.hook(stream, name, before_wait, leave)


def _is_called_by_distributed() -> bool:
    """FSDP runs its collectives on streams of its own, and has the model's stream wait for them."""
    frame = sys._getframe()
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("torch.distributed.")


def add_stream(track: Track, stream: Any) -> None:
    for device in (progress.device for progress in track.progress):
        if (stream.device_type, stream.device_index) == (device.stream.device_type, device.index):
            device.add_stream(stream)


def streams_in_reach(torch: Any, model: Any) -> Iterator[Any]:
    """Among the model's attributes and the script's globals, since `with torch.Stream()` cannot be hooked."""
    scopes = [vars(module) for module in torch.nn.Module.modules(model)] if model is not None else []
    frame: Any = sys._getframe()
    while frame is not None:
        scopes[:0] = [frame.f_globals] * is_users(frame.f_code.co_filename)
        frame = frame.f_back
    for value in itertools.islice((value for scope in scopes for value in list(scope.values())), _MOST_VALUES):
        for each in value[:8] if type(value) in (list, tuple) else (value,):
            if issubclass(type(each), torch.Stream):
                yield each
