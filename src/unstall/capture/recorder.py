"""What probes share: it lasts from installation to removal, and hands each process its own session."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from unstall.capture.flush_loop import until_next_flush
from unstall.capture.hooking.guard import Function, Guard, Meter, say
from unstall.capture.hooking.imports import ImportWatcher
from unstall.capture.options import Options
from unstall.capture.state.session import Session, StepWatcher
from unstall.capture.state.track import PerThread, Track
from unstall.capture.stopping.halt import halt_rank
from unstall.masking import mask_message
from unstall.store import notes
from unstall.timeline import facts

_FLUSH_TAKES_S = 0.05


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.watches_next_calls = options.is_limited or options.trace
        self.imports = ImportWatcher()
        self.meter = Meter()
        self.local = PerThread()
        self.has_live_workers: Callable[[], bool] = bool
        self.loader_hooks: Any = None  # for loaders that override torch's methods
        self.has_optimizer = False
        self.has_shortcuts = True  # they do not ask whether their guard is on, so all go when any guard fails
        self.hook_cuda: Callable[[], Any] = bool
        self.find_device: Callable[[Track, Any], object] = lambda _track, _model: None
        self.see_model: Callable[[Any], object] = lambda _model: None
        self.find_device_by_loss: Callable[[Track, Any], object] = lambda _track, _losses: None
        self.around_modules: Callable[[Function], Function] = lambda call: call
        self.step_watchers: list[tuple[Guard, Callable[[Session], StepWatcher]]] = []
        self.epoch_ids, self.loader_ids = itertools.count(), itertools.count()
        self.guards: dict[str, Guard] = {}
        self._problems: list[facts.Problem] = []
        self._session: Session | None = None
        self._session_lock = threading.RLock()
        self._stopping = threading.Lock()
        atexit.register(self._switch_off)  # after `close`, which is registered later

    @property
    def session(self) -> Session:
        """Made on first use, so that a process that neither trains nor loads gets no thread and no file."""
        if self._session is None:
            with self._session_lock:
                self._session = self._session or Session(self)
        return self._session

    @property
    def open_session(self) -> Session | None:
        session = self._session
        return session if session is not None and session.is_open and not session.is_closed else None

    def discard_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def track(self) -> Track:
        """The calling thread's track. Asking for it starts the recording of this process."""
        track = self.local.track
        if track is None:
            session = self.session
            track = self.local.track = session.tracks.get(threading.get_ident()) or session.add_track()
            self.opened()
        return track

    def opened(self) -> Session:
        """The session, which from now on is written."""
        session = self._session or self.session
        if not session.is_open and not session.is_closed:
            for problem in self._problems:
                self._announce(problem)
            session.open()
        return session

    def guard(self, name: str) -> Guard:
        if name not in self.guards:
            self.guards[name] = Guard(name, self._hook_failed, self.meter, self.local)
        return self.guards[name]

    def when_imported(self, module: str, guard: Guard, install: Callable[[Any], None]) -> None:
        self.imports.when_imported(module, guard.guarded(install))

    def watch_steps(self, guard: Guard, make: Callable[[Session], StepWatcher]) -> None:
        self.step_watchers.append((guard, make))

    def next_call_begins(self, track: Track) -> None:
        """In a loop with no model, each pull is a step."""
        session = self.session
        if not self.options.no_model and (self.has_optimizer or session.training):
            return
        self.stop_if_due(track, "pulls")
        if self.options.trace:
            session.watch_step(track)

    def stop_if_due(self, track: Track, counter: str) -> None:
        """Called between steps. If `--steps` or `--for` is reached, it never returns."""
        session = self.session
        if (limit := session.limit) is None or (session.is_closed and not self._stopping.locked()):
            return
        if reason := limit.reason_to_stop(track.steps, counter, self.has_optimizer):
            if not self._stopping.acquire(blocking=False):
                threading.Event().wait()  # another thread is stopping the process
            session.writer.note(notes.Stopped(reason))
            halt_rank(limit, lambda: self.close(wait_for_workers=False))

    def close(self, wait_for_workers: bool = True) -> None:
        session = self._session
        if session is None or session.is_closed:
            return
        if self.local.track is not None:
            self.local.track.collect_device_events()
        session.close()
        if wait_for_workers and session.is_open and self.has_live_workers():
            time.sleep(until_next_flush() + _FLUSH_TAKES_S)  # they are about to be killed, or read while they live

    def remove(self) -> None:
        self.close()
        atexit.unregister(self._switch_off)
        self.imports.close()
        for guard in reversed(self.guards.values()):
            guard.remove()

    def pause_around_forks(self, guard: Guard) -> None:
        """Python counts threads after it has run the fork handlers, so ours can start again only once fork returns."""

        def pause(*_: object) -> Session | None:
            if (session := self._session) is not None and not session.is_closed:
                session.pause()
            return session

        for name in ("fork", "forkpty"):
            if sys.version_info >= (3, 12) and hasattr(os, name):
                guard.hook(os, name, pause, lambda session, *_: session.resume())

    def after_fork_in_child(self) -> None:
        inherited, self._session = self._session, None
        self.local.track = None
        self.meter.reset()
        self._session_lock = threading.RLock()
        if inherited is not None:
            with contextlib.suppress(OSError):
                inherited.abandon_in_child()

    def _switch_off(self) -> None:
        """A loader that outlives the script is torn down when our modules' globals are already gone."""
        self._end_shortcuts()
        for guard in self.guards.values():
            guard.on = False

    def _end_shortcuts(self) -> None:
        self.has_shortcuts = False
        if self._session is not None:
            self._session.end_shortcuts()

    def _hook_failed(self, name: str, message: str) -> None:
        problem = facts.Problem(name, message)
        self._problems.append(problem)
        self._end_shortcuts()
        if self._session is not None and self._session.is_open:
            self._announce(problem)

    def _announce(self, problem: facts.Problem) -> None:
        self.session.writer.note(problem)
        if not self.session.is_worker:  # every epoch's workers would repeat it; the report lists theirs
            say(f"the {problem.probe} probe failed and is off; training goes on ({mask_message(problem.message)})")
