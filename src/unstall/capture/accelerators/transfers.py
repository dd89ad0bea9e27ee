"""Copies to the device, and the points at which the host waits for it."""

from __future__ import annotations

import sys
import threading
from time import monotonic_ns
from typing import NamedTuple

from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store.tables import SYNCS, TRANSFERS
from unstall.timeline.codes import LOADING, Activity

_PART_OF_A_WAIT = LOADING | {Activity.CHECKPOINT, Activity.COMPILE}
_NOT_THE_JOBS = frozenset({Activity.SYNC, Activity.TRANSFER, Activity.PROFILER})


class Copy(NamedTuple):
    nbytes: int
    pinned: bool
    non_blocking: bool


class DeviceCall(NamedTuple):
    session: Session
    track: Track | None
    outer: int | None  # None if it left no mark
    copy: Copy | None  # None for a sync
    stack: int
    on_model_stream: bool
    start: int


def begin(recorder: Recorder, copy: Copy | None = None) -> DeviceCall | None:
    session, track = recorder.open_session, recorder.local.track
    if session is None or session.is_worker or (track is not None and track.activity in _NOT_THE_JOBS):
        return None
    stack = session.stacks.at_call_site(sys._getframe())
    device = track.device if track is not None else None
    on_model_stream = copy is not None and track is not None and (device is None or device.is_on_followed_stream())
    outer = None
    if track is not None and track.activity not in _PART_OF_A_WAIT:
        outer = track.enter(Activity.SYNC if copy is None else Activity.TRANSFER)
    return DeviceCall(session, track, outer, copy, stack, on_model_stream, monotonic_ns())


def end(call: DeviceCall, _result: object, error: BaseException | None) -> None:
    session, track, outer, copy, stack, on_model_stream, start = call
    now = monotonic_ns()
    if track is not None and outer is not None:
        track.switch(outer)
    if error is not None:
        return
    stream = track.stream if track is not None else session.writer.stream(threading.get_native_id())
    if copy is None:
        stream.add(SYNCS, start, now, stack)
        session.totals.add(sync_points=1)
    else:
        stream.add(TRANSFERS, start, now, stack, *copy, on_model_stream)
        # The host's time in a copy is mostly a wait for earlier work, so the device's is taken where it is known.
        is_timed_by_events = on_model_stream and outer is not None and track is not None and track.device is not None
        session.totals.add(copy_ns=0 if is_timed_by_events else now - start, bytes_to_device=copy.nbytes)
