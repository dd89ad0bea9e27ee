"""WebLoader, whose later stages may cut what its DataLoader gives into other batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import Source
from unstall.timeline.codes import LOADING


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    @guard.guarded
    def note_batch(source: Source) -> None:
        track = recorder.local.track
        if track is not None and track.activity not in LOADING:
            track.steps.regrouped(source)

    def noting_each(batches: Iterator[Any]) -> Iterator[Any]:
        source = Source()
        try:
            # Not a loop, whose variable would keep the last batch alive.
            yield from map(lambda batch: (note_batch(source), batch)[1], batches)  # noqa: C417
        finally:
            source.finished = True

    def hook(module: Any) -> None:
        original = module.WebLoader.__iter__

        def iterate(loader: Any) -> Any:
            has_stages = len(getattr(loader, "pipeline", ())) > 1
            return noting_each(original(loader)) if has_stages and guard.on else original(loader)

        guard.wrap(module.WebLoader, "__iter__", lambda _: iterate)

    recorder.when_imported("webdataset.compat", guard, hook)
