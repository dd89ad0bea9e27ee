"""One process's recording: its file, its threads' tracks and steps, and its two background threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, Protocol

from unstall.capture.flush_loop import FlushLoop
from unstall.capture.sampling.sampler import Sampler
from unstall.capture.state import identity
from unstall.capture.state.counters import Counters, NameTable, Totals
from unstall.capture.state.stacks import StackTable
from unstall.capture.state.track import Track
from unstall.capture.stopping.limit import Limit
from unstall.store.tables import CALLS
from unstall.store.writer import Writer
from unstall.timeline import facts

if TYPE_CHECKING:
    from unstall.capture.recorder import Recorder

# How long an ending process waits for a slow disk. A trainer waits for its workers at every epoch's end.
RANK_CLOSE_S = 3.0
WORKER_CLOSE_S = 0.5
PAUSE_FOR_FORK_S = 0.05
# After the first steps, a step that needs nothing but its marks and row lets hooks take their shortcuts for a while.
FOLLOWED_STEPS = 64
QUICK_FOR_NS = 250_000_000


class StepWatcher(Protocol):
    """A guard that works step by step. Both are called on the thread that trains.

    Of quick steps it is told of only some, unless it has an observer on the track or `Options.acts_on_each_step`.
    """

    def step_begins(self, track: Track, evaluating: bool, /) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(self, recorder: Recorder) -> None:
        options, guard = recorder.options, recorder.guard
        self.options = options
        self.writer = Writer(options.folder, identity.this_process(), monotonic_ns())
        self.stacks = StackTable(self.writer)
        self.names = NameTable(self.writer)
        self.counters = Counters(self.writer, self.names)
        self.totals = Totals()
        self.noted_iterables: set[int] = set()
        self.tracks: dict[int, Track] = {}
        self.training: Track | None = None  # in a worker, the thread that fetches
        self.is_worker = False
        self.is_open = False  # until then nothing is written
        self.is_closed = False
        self.limit = Limit(options) if options.is_limited else None
        self.sampler = Sampler(guard("stacks"), self.writer, self.stacks, self._live_tracks)
        self.rank: facts.Placement | None = None
        self._upkeep = FlushLoop(self, guard)
        self._environment: facts.Environment | None = None
        self._flusher = self._upkeep.thread
        self._recorder = recorder
        self._on_step: list[Callable[[Track, bool], object]] | None = None
        self._on_close: list[Callable[[], object]] = []
        self._rank_due = 1  # a step

    def add_track(self) -> Track:
        track = self.tracks[threading.get_ident()] = Track(self.writer, self.is_worker)
        self.sampler.watch_current_thread(track)
        self.sampler.thread.start()
        return track

    def open(self) -> None:
        if not self.is_open and not self.is_closed:
            self.is_open = True
            options = self.options
            if (options.trace or options.probes_layers) and not self.is_worker:
                trace_from = options.trace_wait + options.trace_warmup + 1 if options.trace else None
                self.writer.note(facts.Asked(trace_from, options.probes_layers))
            self._upkeep.note_usage()
            self._flusher.start()

    def begin_step(self, track: Track, evaluating: bool, model: Any = None) -> None:
        count, meter = track.steps.count, self._recorder.meter
        self.training = self.training or track
        if self.limit is not None and track is self.training and not track.steps.marked:
            self._recorder.stop_if_due(track, "finished")
        track.journal.steps += monotonic_ns(), evaluating
        self.watch_step(track, evaluating, model)
        if count >= meter.due and track is self.training:
            meter.step_begins(track, count)
        if count >= self._rank_due:  # ever more rarely
            self._rank_due = 2 * count
            self.note_rank()
        is_observed = len(track.observers) > (track.device is not None)  # a device's own needs only the marks
        is_followed = self.options.acts_on_each_step or is_observed or meter.is_on or not self._recorder.has_shortcuts
        is_quick = count >= FOLLOWED_STEPS and track is self.training
        track.quick_until = monotonic_ns() + QUICK_FOR_NS if is_quick and not is_followed else 0

    def end_shortcuts(self) -> None:
        for track in self._live_tracks():
            track.quick_until = 0

    def enter_with_caller(self, track: Track, activity: int) -> tuple[Track, int]:
        """Begin a rare activity, and note the lines that called it. Returns a token for `leave`."""
        token = track, track.enter(activity)
        track.stream.add(CALLS, monotonic_ns(), activity, self.stacks.here())
        return token

    def watch_step(self, track: Track, evaluating: bool = False, model: Any = None) -> None:
        self._recorder.see_model(model)
        if track.device is not None:
            track.collect_device_events()
        else:
            self._recorder.find_device(track, model)
        if track is (self.training or self.main_track()):
            for step_begins in self._on_step or self._make_watchers():
                step_begins(track, evaluating)

    def _make_watchers(self) -> list[Callable[[Track, bool], object]]:
        if self._on_step is None:
            self._on_step = []
            for guard, make in self._recorder.step_watchers:
                if (watcher := guard.guarded(make)(self)) is not None:
                    self._on_step.append(guard.guarded(watcher.step_begins))
                    self._on_close.append(guard.guarded(watcher.close))
        return self._on_step

    def step_marked(self, track: Track) -> None:
        self.training = self.training or track
        if track.steps.marked.bit_count() == 1:
            self.note_rank()
        if track is self.training:
            self._recorder.stop_if_due(track, "marked")
        if not track.steps.count:
            self.watch_step(track)

    def note_rank(self) -> None:
        if self.is_worker:
            return
        rank, environment = identity.this_rank(), identity.this_environment()
        if rank is not None and rank != self.rank:
            self.rank = rank
            self.writer.note(rank)
        if environment != self._environment:
            self._environment = environment
            self.writer.note(environment)
        if rank is not None and rank.world_size > 1 and self.training is not None and self.training.device is None:
            self.training.sample_useful_work()  # to find the line on which one rank is slower than the others

    def pause(self) -> None:
        """From Python 3.12 on, forking beside other threads gives a warning."""
        for thread in (self.sampler.thread, self._flusher):
            thread.stop(PAUSE_FOR_FORK_S)
            thread.wait_until_gone(PAUSE_FOR_FORK_S)

    def resume(self) -> None:
        if not self.is_closed:
            if self.tracks:
                self.sampler.thread.start()
            if self.is_open:
                self._flusher.start()

    def flush_now(self) -> None:
        """For a process that is about to be replaced, and goes on if that fails."""
        self._flusher.start()
        self._flusher.stop(RANK_CLOSE_S, self._upkeep.flush)
        self._flusher.start()

    def close(self) -> None:
        if self.is_closed:
            return
        for close in self._on_close:
            close()
        self.is_closed = True
        self.end_shortcuts()
        self.sampler.stop()
        if self.is_open:
            self._flusher.start()
            self._flusher.stop(WORKER_CLOSE_S if self.is_worker else RANK_CLOSE_S, self._upkeep.finish)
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

    def main_track(self) -> Track | None:
        return self.training or next(iter(self._live_tracks()), None)
