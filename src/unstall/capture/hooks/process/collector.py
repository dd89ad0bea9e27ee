"""Garbage collections. One on any thread holds the GIL, and so stops the training thread."""

from __future__ import annotations

import gc
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.store.tables import COLLECTIONS

# The youngest generation is collected many times a step; shorter pauses stay with the activity that they fall in.
SHORTEST_NS = 50_000
SHORTEST_WITH_STACK_NS = 1_000_000


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    start = allocated = 0

    @guard.guarded
    def note(generation: int, end: int) -> None:
        if (session := recorder.open_session) is None or session.is_worker:
            return
        forced = not gc.isenabled() or allocated < gc.get_threshold()[0]
        stack = session.stacks.here() if end - start >= SHORTEST_WITH_STACK_NS else 0
        session.writer.stream(0).add(COLLECTIONS, start, end, generation, forced, stack)
        if (track := recorder.local.track) is not None and track.epoch is not None:
            track.epoch.detail.paused_ns += end - start

    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal start, allocated
        if not guard.on:  # at exit, this module's names may be gone
            return
        if phase == "start":
            start, allocated = monotonic_ns(), gc.get_count()[0]
        elif (end := monotonic_ns()) - start >= SHORTEST_NS:
            note(info["generation"], end)

    gc.callbacks.append(on_collection)
    guard.on_removal(lambda: gc.callbacks.remove(on_collection))
