"""One process's recording: its file, its threads' tracks, and the hooks that follow its steps."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from time import monotonic_ns
from typing import Protocol

from unstall.capture.hooking.guard import Guard
from unstall.capture.options import Options
from unstall.capture.sampling.periodic import PeriodicThread
from unstall.capture.sampling.sampler import Sampler
from unstall.capture.state import identity
from unstall.capture.state.counters import Counters, NameTable, Totals
from unstall.capture.state.stacks import StackTable
from unstall.capture.state.track import Track
from unstall.capture.stopping.limit import Limit
from unstall.store.tables import CALLS
from unstall.store.writer import Writer
from unstall.timeline import facts


class StepWatcher(Protocol):
    """A hook that works step by step. Both are called on the thread that trains.

    It is told only of checked steps, which after the first are few, unless it has an observer on the track or
    `Options.acts_on_each_step` holds.
    """

    def step_begins(self, track: Track, evaluating: bool, /) -> None: ...

    def close(self) -> None: ...


MakeWatcher = tuple[Guard, Callable[["Session"], StepWatcher]]


class Session:
    def __init__(self, options: Options, guard: Callable[[str], Guard], watchers: Sequence[MakeWatcher]) -> None:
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
        self.queue_samplers: list[PeriodicThread] = []
        self.rank: facts.Placement | None = None
        self._environment: facts.Environment | None = None
        self._watchers = watchers
        self._on_step: list[Callable[[Track, bool], object]] | None = None
        self._on_close: list[Callable[[], object]] = []

    def add_track(self) -> Track:
        track = self.tracks[threading.get_ident()] = Track(self.writer, self.is_worker)
        self.sampler.watch_current_thread(track)
        self.sampler.thread.start()
        return track

    def run_beside(self, queue_sampler: PeriodicThread) -> None:
        self.queue_samplers.append(queue_sampler)
        queue_sampler.start()

    def stop_queue_samplers(self) -> None:
        while self.queue_samplers:
            self.queue_samplers.pop().stop(timeout=0.1)

    def open(self) -> None:
        self.is_open, options = True, self.options
        if (options.trace or options.profiles_layers) and not self.is_worker:
            trace_from = options.trace_wait + options.trace_warmup + 1 if options.trace else None
            self.writer.note(facts.Asked(trace_from, options.profiles_layers))

    def enter_with_caller(self, track: Track, activity: int) -> tuple[Track, int]:
        """Begin a rare activity, and note the lines that called it. Returns a token for `leave`."""
        token = track, track.enter(activity)
        track.stream.add(CALLS, monotonic_ns(), activity, self.stacks.here())
        return token

    def tell_watchers(self, track: Track, evaluating: bool) -> None:
        if track is (self.training or self.main_track()):
            for step_begins in self._on_step or self._make_watchers():
                step_begins(track, evaluating)

    def _make_watchers(self) -> list[Callable[[Track, bool], object]]:
        if self._on_step is None:
            self._on_step = []
            for guard, make in self._watchers:
                if (watcher := guard.guarded(make)(self)) is not None:
                    self._on_step.append(guard.guarded(watcher.step_begins))
                    self._on_close.append(guard.guarded(watcher.close))
        return self._on_step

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
        if rank is not None and rank.world_size > 1 and self.training is not None:
            self.training.sample_useful_work()  # to find the line on which one rank is slower than the others

    def close(self) -> None:
        for close in self._on_close:
            close()
        self.is_closed = True
        self.sampler.stop()

    def abandon_in_child(self) -> None:
        self.is_closed = True
        self.sampler.release_signal()
        self.close_handles()

    def close_handles(self) -> None:
        for track in self._live_tracks():
            track.thread.close()

    def _live_tracks(self) -> Collection[Track]:
        return list(self.tracks.values())

    def main_track(self) -> Track | None:
        return self.training or next(iter(self._live_tracks()), None)
