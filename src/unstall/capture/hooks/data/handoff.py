"""A batch on its way from a worker to the training process: pickling on one side, unpickling on the other."""

from __future__ import annotations

import multiprocessing.queues
from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track
from unstall.store.tables import SENDS
from unstall.timeline.codes import Stage


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    def before_send(args: Arguments, _: Keywords) -> tuple[Track, tuple[int, int], int, int] | None:
        session, message = recorder.open_session, args[0]
        track = session.training if session is not None and session.is_worker else None
        if track is None or type(message) is not tuple or len(message) != 2:
            return None
        batch = track.output.take(message[1])
        return None if batch is None else (track, batch, monotonic_ns(), thread_time_ns())

    def after_send(token: tuple[Track, tuple[int, int], int, int], _result: object, _error: object) -> None:
        track, batch, start, cpu = token
        track.stream.add(SENDS, *batch, start, monotonic_ns(), thread_time_ns() - cpu)

    def before_receive(_args: Arguments, _kwargs: Keywords) -> tuple[Track, int, int] | None:
        track = recorder.local.track
        if track is None or track.epoch is None or track.stage != Stage.NONE:
            return None
        track.stage = Stage.RECEIVE
        return track, Stage.NONE, monotonic_ns()

    def after_receive(token: tuple[Track, int, int], _result: object, _error: object) -> None:
        track, stage, start = token
        track.stage = stage
        track.epoch.receive += monotonic_ns() - start

    queues: Any = multiprocessing.queues
    pickler = queues._ForkingPickler
    # A subclass, so that only queues are timed. It is named for where it is put, which is where pickle looks for it.
    methods = {name: staticmethod(getattr(pickler, name)) for name in ("dumps", "loads")}
    timed = type("_ForkingPickler", (pickler,), {"__module__": queues.__name__, **methods})
    guard.replace(queues, "_ForkingPickler", timed)
    guard.hook(timed, "dumps", before_send, after_send)
    guard.hook(timed, "loads", before_receive, after_receive)
