"""Saving that blocks the loop."""

from __future__ import annotations

import functools
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import TOP_LEVEL
from unstall.capture.state.track import Track, leave
from unstall.timeline.codes import Activity

SAVERS = {
    "torch": ["save"],
    "torch.jit": ["save"],
    "torch.distributed.checkpoint": ["save", "async_save", "save_state_dict"],
    "safetensors.torch": ["save_file", "save_model"],
}


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def before(_args: Arguments, _kwargs: Keywords) -> tuple[Track, int] | None:
        track = recorder.local.track
        if track is None or track.activity not in TOP_LEVEL:
            return None
        return recorder.session.enter_with_caller(track, Activity.CHECKPOINT)

    def hook_savers(names: list[str], module: Any) -> None:
        for name in names:
            if hasattr(module, name):
                guard.hook(module, name, before, leave)

    for module, names in SAVERS.items():
        recorder.when_imported(module, guard, functools.partial(hook_savers, names))
