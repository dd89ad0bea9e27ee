"""One process's recording: its file, its threads' tracks, and the two background threads."""

from __future__ import annotations

import contextlib
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Protocol

from unstall.capture import identity
from unstall.capture.guard import say
from unstall.capture.limits import Limit
from unstall.capture.names import NameTable
from unstall.capture.reading import Reading
from unstall.capture.sampler import Sampler
from unstall.capture.stacks import StackTable
from unstall.capture.standstill import Standstill
from unstall.capture.tallies import Tallies
from unstall.capture.ticker import Ticker
from unstall.capture.totals import Totals
from unstall.capture.track import Track
from unstall.store import folders, notes
from unstall.store.folders import CLOSED, STALLED
from unstall.store.tables import STEPS, USAGE
from unstall.store.thinning import DETAIL_SHARE, LATECOMERS_SHARE
from unstall.store.writer import Writer

if TYPE_CHECKING:
    from unstall.capture.recorder import Recorder

FLUSH_INTERVAL_S = 0.5
# How long an ending process waits for a slow disk. A trainer waits for its workers at every epoch's end.
TRAINER_CLOSE_S = 3.0
WORKER_CLOSE_S = 0.5
PAUSE_FOR_FORK_S = 0.05
# A loop that has shown no device in this many steps is searched for one only this often.
SEARCH_EVERY = 64


def until_next_flush() -> float:
    """All processes of a host flush at the same instants, so a trainer knows when its workers have."""
    return FLUSH_INTERVAL_S - time.monotonic() % FLUSH_INTERVAL_S


class StepWatcher(Protocol):
    """A probe that works step by step. Both are called on the thread that trains."""

    def step_begins(self, track: Track, evaluating: bool, /) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(self, recorder: Recorder) -> None:
        options, probe = recorder.options, recorder.probe
        self.options = options
        self.writer = Writer(options.folder, identity.this_process(), time.monotonic_ns())
        self.stacks = StackTable(self.writer)
        self.names = NameTable(self.writer)
        self.tallies = Tallies(self.writer, self.names)
        self.totals = Totals()
        self.noted_iterables: set[int] = set()
        self.tracks: dict[int, Track] = {}
        self.trainer: Track | None = None  # in a worker, the thread that fetches
        self.is_worker = False
        self.is_open = False  # until then nothing is written
        self.is_closed = False
        self.is_paused = False
        self.limit = Limit(options) if options.is_limited else None
        self.sampler = Sampler(probe("stacks"), self.writer, self.stacks, self._live_tracks)
        self._flush = probe("disk").guarded(self._flush_within_cap)
        self._note_usage = probe("usage").guarded(self._add_usage)
        self._note_tallies = probe("tallies").guarded(self.tallies.write)
        self._poll_limit = probe("limits").guarded(self._check_limit)
        reading = Reading(self.writer)
        self.sampler.on_blocked_fetch = probe("storage").guarded(reading.found_blocked)
        self._note_reads = probe("storage").guarded(reading.write_totals)
        self._standstill = Standstill(self.stacks, options.hang_after)
        self._note_standstill = probe("hangs").guarded(self._check_standstill)
        self._has_stalled = False
        self._environment: notes.Environment | None = None
        self._flusher = Ticker(until_next_flush, self._tick)
        self._recorder, self._meter = recorder, recorder.meter
        self._on_step: list[Callable[[Track, bool], object]] | None = None
        self._on_close: list[Callable[[], object]] = []
        self._rank: notes.Rank | None = None
        self._affinity: list[int] | None = None

    def add_track(self) -> Track:
        track = self.tracks[threading.get_ident()] = Track(self.writer, self.is_worker)
        self.sampler.watch_current_thread(track)
        self.sampler.ticker.start()
        return track

    def open(self) -> None:
        if not self.is_open and not self.is_closed:
            self.is_open = True
            options = self.options
            if (options.trace or options.probes_layers) and not self.is_worker:
                trace_from = options.trace_wait + options.trace_warmup + 1 if options.trace else None
                self.writer.note(notes.Asked(trace_from, options.probes_layers))
            self._note_usage()
            self._flusher.start()

    def begin_step(self, track: Track, evaluating: bool, model: Any = None) -> None:
        count = track.steps.count
        if self.trainer is None:
            self.trainer = track
        if self.limit is not None and not track.steps.marked:
            self._end_job_if_due(track, count - 1)
        track.stream.add(STEPS, time.monotonic_ns(), evaluating)
        self.watch_step(track, evaluating, model)
        if count >= self._meter.due and track is self.trainer:
            self._meter.step_begins(track, count)
        if count & (count - 1) == 0:  # ever more rarely
            self.note_rank()
        if self.is_paused:
            self.resume()

    def watch_step(self, track: Track, evaluating: bool = False, model: Any = None) -> None:
        if track.device is not None:
            track.collect_device_events()
        elif (count := track.steps.count) < SEARCH_EVERY or count % SEARCH_EVERY == 0:
            self._recorder.find_device(track, model)
        if track is (self.trainer or self.main_track()):
            for step_begins in self._on_step or self._make_watchers():
                step_begins(track, evaluating)

    def _make_watchers(self) -> list[Callable[[Track, bool], object]]:
        if self._on_step is None:
            self._on_step = []
            for probe, make in self._recorder.step_watchers:
                if (watcher := probe.guarded(make)(self)) is not None:
                    self._on_step.append(probe.guarded(watcher.step_begins))
                    self._on_close.append(probe.guarded(watcher.close))
        return self._on_step

    def step_marked(self, track: Track) -> None:
        self.trainer = self.trainer or track
        if track.steps.marked.bit_count() == 1:
            self.note_rank()
        self._end_job_if_due(track, track.steps.marked)
        if not track.steps.count:
            self.watch_step(track)

    def _end_job_if_due(self, track: Track, steps_done: int) -> None:
        if self.limit is not None and track is self.trainer and self.limit.is_reached(steps_done):
            self._recorder.end_job()

    def note_rank(self) -> None:
        if self.is_worker:
            return
        rank, environment = identity.this_rank(), identity.this_environment()
        if rank is not None and rank != self._rank:
            self._rank = rank
            self.writer.note(rank)
        if environment != self._environment:
            self._environment = environment
            self.writer.note(environment)
        if rank is not None and rank.world_size > 1 and self.trainer is not None and self.trainer.device is None:
            self.trainer.sample_useful_work()  # to find the line on which one rank is slower than the others

    def pause(self) -> None:
        """From Python 3.12 on, forking beside other threads gives a warning."""
        self.is_paused = True
        for ticker in (self.sampler.ticker, self._flusher):
            ticker.stop(PAUSE_FOR_FORK_S)
            ticker.wait_until_gone(PAUSE_FOR_FORK_S)

    def resume(self) -> None:
        self.is_paused = False
        if not self.is_closed:
            self.sampler.ticker.start()
            if self.is_open:
                self._flusher.start()

    def flush_now(self) -> None:
        """For a process that is about to be replaced, and goes on if that fails."""
        self._flusher.start()
        self._flusher.stop(TRAINER_CLOSE_S, self._flush)
        self._flusher.start()

    def close(self) -> None:
        if self.is_closed:
            return
        for close in self._on_close:
            close()
        self.is_closed = True
        self.sampler.stop()
        if self.is_open:
            self._flusher.start()
            self._flusher.stop(WORKER_CLOSE_S if self.is_worker else TRAINER_CLOSE_S, self._finish)
        self._close_handles()

    def abandon_in_child(self) -> None:
        self.is_closed = True
        self.sampler.release_signal()
        self._close_handles()

    def _close_handles(self) -> None:
        for track in list(self.tracks.values()):
            track.thread.close()

    def _live_tracks(self) -> Collection[Track]:
        return list(self.tracks.values())

    def _tick(self, _late_ns: int) -> None:
        if self.is_worker and os.path.exists(os.path.join(self.options.folder, CLOSED)):
            self.sampler.stop()
            return
        self._forget_ended_threads()
        self._note_usage()
        self._note_tallies()
        self._poll_limit()
        self._note_standstill()
        self._flush()

    def _finish(self) -> None:
        self._note_usage()
        self._note_tallies()
        self._flush(last=True)

    def _flush_within_cap(self, *, last: bool = False) -> None:
        """The monitor counts all of this host's files. Without one, each process still counts its own."""
        writer, folder, cap = self.writer, self.options.folder, self.options.max_disk
        if not writer.is_thinning and (self.is_worker or writer.size >= LATECOMERS_SHARE * cap):
            if writer.size >= DETAIL_SHARE * cap:
                folders.mark_thinned(folder)
            if folders.is_thinned(folder):
                writer.start_thinning()
        writer.flush(last=last)

    def _forget_ended_threads(self) -> None:
        for ident in self.tracks.keys() - sys._current_frames().keys():
            self.tracks.pop(ident).thread.close()

    def _check_limit(self) -> None:
        track = self.main_track()
        if self.limit is not None and track is not None and not self.is_worker:
            self.limit.poll(track.steps.so_far, self._rank.world_size if self._rank else 1)

    def _check_standstill(self) -> None:
        track = self.main_track()
        if track is None or (standing := self._standstill.check(track)) is None:
            return
        self.writer.note(standing)
        if standing.is_stalled and not self._has_stalled:
            self._has_stalled = True
            if not self.options.is_launched:
                say(f"no step has finished for much longer than usual; see: unstall report {self.options.folder}")
            with contextlib.suppress(OSError):
                open(os.path.join(self.options.folder, STALLED + platform.node()), "w").close()

    def main_track(self) -> Track | None:
        return self.trainer or next(iter(self._live_tracks()), None)

    def _add_usage(self) -> None:
        track = self.main_track()
        if track is None:
            return
        thread = track.thread
        own_cpu = self.sampler.own_cpu_ns + (0 if threading.get_ident() == thread.ident else time.thread_time_ns())
        usage = (time.monotonic_ns(), time.process_time_ns(), thread.cpu_ns(), thread.run_queue_ns(), own_cpu)
        self.writer.stream(thread.native_id).add(USAGE, *usage)
        self._note_reads()
        affinity = thread.affinity()
        if affinity is not None and affinity != self._affinity:
            self._affinity = affinity
            self.writer.note(notes.Affinity(affinity))
