"""Captures of graphs, which any event or query of ours would break, and their replays."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from unstall.capture.accelerators.backend import Backend
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import site_of
from unstall.capture.state.track import Track
from unstall.timeline.codes import Activity


class Graphs:
    def __init__(self, recorder: Recorder, backend: Backend) -> None:
        self.captures: set[int] = set()  # the ids of the graphs that are being captured, on any thread
        self.lock = threading.RLock()  # held by a thread of ours while it calls the device
        self._recorder, self._backend = recorder, backend
        self._is_stream_capturing: Callable[[], bool] = getattr(backend.module, "is_current_stream_capturing", bool)

    def is_capturing(self) -> bool:
        """For the job's threads. The device itself tells only of this thread's stream."""
        return bool(self.captures) or self._is_stream_capturing()

    def hook(self, guard: Guard) -> None:
        modules = (self._backend.module, getattr(self._backend.torch, "accelerator", None))
        found = (value for module in filter(None, modules) for name, value in vars(module).items() if "Graph" in name)
        for graph in {each for each in found if isinstance(each, type) and "capture_begin" in vars(each)}:
            guard.hook(graph, "capture_begin", self._before_capture, self._after_begin)
            guard.hook(graph, "capture_end", lambda args, _: id(args[0]), lambda key, *_: self.captures.discard(key))
            guard.mark(graph, "replay", self._begin_replay)

    def _before_capture(self, args: Arguments, _: Keywords) -> int:
        with self.lock:
            self.captures.add(id(args[0]))
        return id(args[0])

    def _after_begin(self, graph: int, _result: object, error: BaseException | None) -> None:
        if error is not None:
            self.captures.discard(graph)

    def _begin_replay(self, track: Track | None, _args: Arguments, _kwargs: Any) -> int | None:
        """A graph that the loop replays itself is its model."""
        track = track or self._recorder.track()
        if track.activity != Activity.OTHER:
            return None
        if track.steps.model_called(site_of(sys._getframe(2)), evaluating=False):
            self._recorder.begin_step(track, evaluating=False)
        track.steps.update_ended()  # unseen, but the same graph again is another step
        return Activity.COMPILED
