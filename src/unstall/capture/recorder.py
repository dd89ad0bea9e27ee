"""What hooks share: it lasts from installation to removal, and hands each process its own session."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from unstall.capture.flush_loop import FlushLoop, until_next_flush
from unstall.capture.hooking.guard import Function, Guard, Meter, say
from unstall.capture.hooking.imports import ImportWatcher
from unstall.capture.options import Options
from unstall.capture.sampling.startup import StartupSampler
from unstall.capture.state.session import MakeWatcher, Session, StepWatcher
from unstall.capture.state.track import PerThread, Track
from unstall.capture.stopping.halt import halt_rank
from unstall.masking import mask_message
from unstall.store import notes
from unstall.store.tables import INFERENCE_CALLS
from unstall.timeline import facts
from unstall.timeline.codes import Activity

_FLUSH_TAKES_S = 0.05
PAUSE_FOR_FORK_S = 0.05
# These first steps are all checked. Of the later ones only one in so long is, unless a hook has to follow each.
CHECKED_STEPS = 64
CHECK_EVERY_NS = 250_000_000


class Recorder:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.watches_next_calls = options.is_limited or options.trace
        self.imports = ImportWatcher()
        self.meter = Meter()
        self.local = PerThread()
        self.startup = StartupSampler()
        self.has_live_workers: Callable[[], bool] = bool
        self.loader_hooks: Any = None  # for loaders that override torch's methods
        self.has_optimizer = False
        self.hook_accelerator: Callable[[], object] = bool
        self.is_capturing: Callable[[], object] = bool  # a graph
        self.on_checked_step: list[Callable[[Track, Any], object]] = []  # each takes the track and the model
        self.find_device_by_loss: Callable[[Track, Any], object] = lambda _track, _losses: None
        self.around_modules: Callable[[Function], Function] = lambda call: call
        self.around_copies: Callable[[Function], Function] = lambda call: call
        self.step_watchers: list[MakeWatcher] = []
        self.epoch_ids, self.loader_ids = itertools.count(), itertools.count()
        self.guards: dict[str, Guard] = {}
        self._problems: list[facts.Problem] = []
        self._session: Session | None = None
        self._flush_loop: FlushLoop  # of that session
        self._rank_due = 1  # a step
        self._session_lock = threading.RLock()
        self._stopping = threading.Lock()
        atexit.register(self._switch_off)  # after `close`, which is registered later

    @property
    def session(self) -> Session:
        """Made on first use, so that a process that neither trains nor loads gets no thread and no file."""
        if self._session is None:
            with self._session_lock:
                if self._session is None:
                    session = Session(self.options, self.guard, self.step_watchers)
                    self._flush_loop, self._rank_due = FlushLoop(session, self.guard), 1
                    self._session = session
        return self._session

    @property
    def open_session(self) -> Session | None:
        session = self._session
        return session if session is not None and session.is_open and not session.is_closed else None

    def discard_session(self) -> None:
        session, self._session = self._session, None
        if session is not None and not session.is_closed:
            session.close()
            session.close_handles()

    def track(self) -> Track:
        """The calling thread's track. Asking for it starts the recording of this process."""
        track = self.local.track
        if track is None:
            session = self.session
            track = self.local.track = session.tracks.get(threading.get_ident()) or session.add_track()
            self.opened()
            self.guard("startup").guarded(self.startup.hand_over)(session, track)
        return track

    def working_track(self) -> Track | None:
        """The calling thread's. Autograd's own threads get that of the thread whose backward pass they run."""
        if (track := self.local.track) is not None or self._session is None:
            return track
        training = self._session.training
        if training is None or training.activity == Activity.OTHER:
            return None
        return training if sys.modules["torch"]._C._current_graph_task_id() != -1 else None

    def opened(self) -> Session:
        """The session, which from now on is written."""
        session = self._session or self.session
        if not session.is_open and not session.is_closed:
            for problem in self._problems:
                self._announce(problem)
            session.open()
            self._flush_loop.start()
        return session

    def guard(self, name: str) -> Guard:
        if name not in self.guards:
            self.guards[name] = Guard(name, self._hook_failed, self.meter, self.local)
        return self.guards[name]

    def when_imported(self, module: str, guard: Guard, install: Callable[[Any], None]) -> None:
        self.imports.when_imported(module, guard.guarded(install))

    def wrap_modules(self, make: Callable[[Function], Function]) -> None:
        """Adds to what is called in place of a module. It must come before the hook on forward is installed."""
        inner = self.around_modules
        self.around_modules = lambda call: make(inner(call))

    def watch_steps(self, guard: Guard, make: Callable[[Session], StepWatcher]) -> None:
        self.step_watchers.append((guard, make))

    def begin_step(self, track: Track, evaluating: bool, model: Any = None) -> None:
        if evaluating and track.steps.follows_training and not track.steps.will_train:
            stack, in_eval_mode = (
                self.session.stacks.at_call_site(sys._getframe()),
                not getattr(model, "training", True),
            )
            track.stream.add(INFERENCE_CALLS, monotonic_ns(), stack, in_eval_mode)
        if (now := monotonic_ns()) < track.next_check:
            track.journal.steps += now, evaluating
            return
        session, count = self.session, track.steps.count
        session.training = session.training or track
        is_training = track is session.training
        if is_training and not track.steps.marked:
            self.stop_if_due(track, "finished")
        track.journal.steps += monotonic_ns(), evaluating
        self._check_step(track, evaluating, model)
        if is_training and count >= self.meter.due:
            self.meter.step_begins(track, count)
        if count >= self._rank_due:  # ever more rarely
            self._rank_due = 2 * count
            session.note_rank()
        is_followed = self.options.acts_on_each_step or track.observers or self.meter.is_on or count < CHECKED_STEPS
        track.next_check = now + CHECK_EVERY_NS if is_training and not is_followed else 0

    def step_marked(self, track: Track) -> None:
        """By `unstall.step()`."""
        session = self.session
        session.training = session.training or track
        if track.steps.marked.bit_count() == 1:
            session.note_rank()
        if track is session.training:
            self.stop_if_due(track, "marked")
        if not track.steps.count:
            self._check_step(track)

    def _check_step(self, track: Track, evaluating: bool = False, model: Any = None) -> None:
        for check in self.on_checked_step:
            check(track, model)
        self.session.tell_watchers(track, evaluating)

    def next_call_begins(self, track: Track) -> None:
        """In a loop with no model, each next() call is a step."""
        session = self.session
        if not self.options.no_model and (self.has_optimizer or session.training):
            return
        self.stop_if_due(track, "batches")
        if self.options.trace:
            self._check_step(track)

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
        self.startup.end()
        session = self._session
        if session is None or session.is_closed:
            return
        session.stop_queue_samplers()
        if self.local.track is not None:
            self.local.track.collect_device_events()
        session.close()
        if session.is_open:
            self._flush_loop.close()
        session.close_handles()
        if wait_for_workers and session.is_open and self.has_live_workers():
            time.sleep(until_next_flush() + _FLUSH_TAKES_S)  # they are about to be killed, or read while they live

    def remove(self) -> None:
        self.close()
        atexit.unregister(self._switch_off)
        self.imports.close()
        for guard in reversed(self.guards.values()):
            guard.remove()

    def flush_now(self) -> None:
        if self.open_session is not None:
            self._flush_loop.flush_now()

    def pause(self) -> None:
        """End our threads until `resume`."""
        self.startup.pause(PAUSE_FOR_FORK_S)
        if (session := self._session) is not None and not session.is_closed:
            for thread in (session.sampler.thread, self._flush_loop.thread, *session.queue_samplers):
                thread.stop(PAUSE_FOR_FORK_S)
                thread.wait_until_gone(PAUSE_FOR_FORK_S)

    def resume(self) -> None:
        self.startup.resume()
        if (session := self._session) is not None and not session.is_closed:
            if session.tracks:
                session.sampler.thread.start()
            if session.is_open:
                self._flush_loop.thread.start()
            for thread in session.queue_samplers:
                thread.start()

    def after_fork_in_child(self) -> None:
        inherited, self._session = self._session, None
        self.local.track = None
        self.meter.reset()
        self.startup.after_fork_in_child()
        self._session_lock = threading.RLock()
        if inherited is not None:
            with contextlib.suppress(OSError):
                inherited.abandon_in_child()

    def _switch_off(self) -> None:
        """A loader that outlives the script is torn down when our modules' globals are already gone."""
        for guard in self.guards.values():
            guard.turn_off()

    def _hook_failed(self, name: str, message: str) -> None:
        problem = facts.Problem(name, message)
        self._problems.append(problem)
        if self._session is not None and self._session.is_open:
            self._announce(problem)

    def _announce(self, problem: facts.Problem) -> None:
        self.session.writer.note(problem)
        if not self.session.is_worker:  # every epoch's workers would repeat it; the report lists theirs
            say(f"the {problem.probe} hook failed and is off; training goes on ({mask_message(problem.message)})")
