"""Garbage collections. One on any thread holds the GIL, and so stops the training thread."""

from __future__ import annotations

import gc
from time import monotonic_ns
from typing import Any

from unstall.capture.guard import Probe
from unstall.capture.recorder import Recorder
from unstall.store.tables import COLLECTIONS

# The youngest generation is collected many times a step; shorter pauses stay in the bucket where they fall.
SHORTEST_NS = 50_000
SHORTEST_WITH_STACK_NS = 1_000_000


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    start = 0
    forced = False

    def on_collection(phase: str, info: dict[str, int]) -> None:
        nonlocal start, forced
        if phase == "start":
            start = monotonic_ns()
            forced = not gc.isenabled() or gc.get_count()[0] < gc.get_threshold()[0]
            return
        end = monotonic_ns()
        if end - start >= SHORTEST_NS and (session := recorder.open_session) is not None and not session.is_worker:
            stack = session.stacks.here() if end - start >= SHORTEST_WITH_STACK_NS else 0
            session.writer.stream(0).add(COLLECTIONS, start, end, info["generation"], forced, stack)
            if (track := recorder.local.track) is not None and track.loader_call is not None:
                track.loader_call.epoch.pace.paused_ns += end - start

    callback = probe.guarded(on_collection)
    gc.callbacks.append(callback)
    probe.on_removal(lambda: gc.callbacks.remove(callback))
