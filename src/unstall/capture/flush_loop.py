"""What a process's writing thread does twice a second: it takes readings, watches for trouble, and flushes."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import time
from collections.abc import Callable

from unstall.capture.hooking.guard import Guard, say
from unstall.capture.sampling.hangs import HangDetector
from unstall.capture.sampling.periodic import PeriodicThread
from unstall.capture.sampling.reads import Reads
from unstall.capture.state.session import Session
from unstall.store import notes
from unstall.store.cap import DiskCap
from unstall.store.folders import CLOSED, STALLED
from unstall.store.tables import USAGE

FLUSH_INTERVAL_S = 0.5
# How long an ending process waits for a slow disk. A rank waits for its workers at every epoch's end.
RANK_CLOSE_S = 3.0
WORKER_CLOSE_S = 0.5


def until_next_flush() -> float:
    """All processes of a host flush at the same instants, so a rank knows when its workers have."""
    return FLUSH_INTERVAL_S - time.monotonic() % FLUSH_INTERVAL_S


class FlushLoop:
    def __init__(self, session: Session, guard: Callable[[str], Guard]) -> None:
        self.thread = PeriodicThread(until_next_flush, self._tick)
        self._flush = guard("disk").guarded(self._try_to_flush)
        self._note_usage = guard("usage").guarded(self._add_usage)
        self._session, self._options, self._writer = session, session.options, session.writer
        self._cap = DiskCap(session.writer, session.options.max_disk)
        self._enforce_cap = guard("cap").guarded(self._cap.enforce)
        self._note_counters = guard("counters").guarded(session.counters.write)
        self._poll_limit = guard("limits").guarded(self._check_limit)
        reads = Reads(session.writer)
        session.sampler.on_blocked_fetch = guard("storage").guarded(reads.found_blocked)
        self._note_reads = guard("storage").guarded(reads.write_totals)
        self._hangs = HangDetector(session.stacks, session.options.hang_after)
        self._note_hang = guard("hangs").guarded(self._check_for_hang)
        self._has_stalled = self._has_failed_to_write = False
        self._affinity: list[int] | None = None

    def start(self) -> None:
        self._note_usage()
        self.thread.start()

    def flush_now(self) -> None:
        """For a process that is about to be replaced, and goes on if that fails."""
        self.thread.start()
        self.thread.stop(RANK_CLOSE_S, self._flush)
        self.thread.start()

    def close(self) -> None:
        self.thread.start()
        self.thread.stop(WORKER_CLOSE_S if self._session.is_worker else RANK_CLOSE_S, self._finish)

    def _finish(self) -> None:
        self._note_usage()
        self._note_counters()
        self._flush(last=True)
        self._cap.close()
        if self._session.limit is not None:
            self._session.limit.close()

    def _tick(self, _late_ns: int) -> None:
        if self._session.is_worker and os.path.exists(os.path.join(self._options.folder, CLOSED)):
            self._session.sampler.stop()
            return
        self._forget_ended_threads()
        self._note_usage()
        self._note_counters()
        self._poll_limit()
        self._note_hang()
        self._flush()
        if not self._session.is_worker:
            self._enforce_cap()

    def _try_to_flush(self, *, last: bool = False) -> None:
        try:
            self._cap.flush(last=last)
        except OSError as error:
            if not self._session.is_worker and (last or not self._has_failed_to_write):
                outcome = "its end is lost" if last else "training goes on, and the write will be tried again"
                say(f"cannot write the recording to {self._options.folder} ({error.strerror}); {outcome}")
            self._has_failed_to_write = True

    def _forget_ended_threads(self) -> None:
        tracks = self._session.tracks
        for ident in set(tracks) - sys._current_frames().keys():  # in this order, or a new thread could seem ended
            tracks.pop(ident).thread.close()
        alive = {track.thread.native_id for track in list(tracks.values())}
        self._writer.forget_threads(alive | {thread.native_id or 0 for thread in threading.enumerate()})

    def _check_limit(self) -> None:
        session = self._session
        if session.limit is not None and (track := session.main_track()) is not None and not session.is_worker:
            session.limit.poll(track)

    def _check_for_hang(self) -> None:
        track, folder = self._session.main_track(), self._options.folder
        if track is None or (standing := self._hangs.check(track)) is None:
            return
        self._writer.note(standing)
        if standing.is_stalled and not self._has_stalled:
            self._has_stalled = True
            if self._options.launcher is None:
                say(f"no step has finished for much longer than usual; see: unstall report {folder}")
            with contextlib.suppress(OSError):
                open(os.path.join(folder, STALLED + platform.node()), "w").close()

    def _add_usage(self) -> None:
        track = self._session.main_track()
        if track is None:
            return
        thread, own_cpu = track.thread, self._session.sampler.own_cpu_ns
        own_cpu += 0 if threading.get_ident() == thread.ident else time.thread_time_ns()
        usage = (time.monotonic_ns(), time.process_time_ns(), thread.cpu_ns(), thread.run_queue_ns(), own_cpu)
        self._writer.stream(thread.native_id).add(USAGE, *usage)
        self._note_reads()
        affinity = thread.affinity()
        if affinity is not None and affinity != self._affinity:
            self._affinity = affinity
            self._writer.note(notes.Affinity(affinity))
