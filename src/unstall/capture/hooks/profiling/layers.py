"""`--layers`: chooses the steps to profile, and writes what each one found."""

from __future__ import annotations

import itertools
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.hooking.inspection import without_tensor_overrides
from unstall.capture.layers.catalog import Catalog
from unstall.capture.layers.dataflow import Dataflow
from unstall.capture.layers.hooks import Finish, StepHooks
from unstall.capture.layers.language import find_parts
from unstall.capture.layers.step import OUTSIDE, ProfiledStep
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.track import Observer, Track
from unstall.store import notes
from unstall.store.tables import LAYER_CALLS, LAYER_PROBES, LAYER_STEPS, PROFILED_STEPS
from unstall.timeline.codes import LOADING, PROBE_NAMES, Activity

# Every second step at first, and then ever more rarely. The first is not like the others.
FIRST_STEP = 2
SHORTEST_GAP, LONGEST_GAP = 2, 100
GAP_SHARE = 1 / 3
MAX_UNREAD = 4


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    if not recorder.options.profiles_layers:
        return
    watchers: dict[Session | None, _Watcher] = {}

    def make(session: Session) -> _Watcher:
        return watchers.setdefault(session, _Watcher(session, guard, torch))

    def current() -> StepHooks | None:
        watcher = watchers.get(recorder.open_session)
        return watcher.hooks if watcher else None

    def is_being_captured() -> bool:
        """Reading a size then would put it into the job's graph, or fix a dimension that is meant to vary."""
        fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        return fake_mode is not None or torch._C._get_tracing_state() is not None

    def before_module(args: Arguments, kwargs: Keywords) -> Finish | None:
        if (hooks := current()) is None or is_being_captured():
            return None
        with without_tensor_overrides():
            return hooks.module_begins(args, kwargs, recorder.local.track is hooks.track)

    def before_backward(args: Arguments, _: Keywords) -> Finish | None:
        hooks, is_reentrant = current(), torch._C._current_graph_task_id() != -1
        if hooks is None or hooks.track.activity in LOADING:
            return None
        is_ours = hooks.track.activity == Activity.BACKWARD if is_reentrant else recorder.local.track is hooks.track
        with without_tensor_overrides():
            return hooks.backward_begins(args[0], is_reentrant) if is_ours else None

    def after(finish: Finish, result: object, _error: object) -> None:
        if guard.on:
            with without_tensor_overrides():
                finish(result)

    recorder.watch_steps(guard, make)
    recorder.wrap_modules(lambda call: guard.around(call, before_module, after))
    guard.hook(torch.autograd, "_engine_run_backward", before_backward, after)


class _Watcher:
    def __init__(self, session: Session, guard: Guard, torch: Any) -> None:
        self.hooks: StepHooks | None = None
        self._session, self._guard, self._torch = session, guard, torch
        self._catalog = Catalog(session.writer, session.options)
        self._observer: Observer | None = None
        # Evaluation is profiled only until the job trains, and is counted apart.
        self._seen = [0, 0]
        self._due = [FIRST_STEP, FIRST_STEP]
        self._has_dataflow = [False, False]
        self._numbers = itertools.count()
        self._unread: list[tuple[Track, ProfiledStep, Dataflow | None]] = []
        self._unmatched_probes = dict(session.options.probes)
        self._any_read = False

    def step_begins(self, track: Track, _evaluating: bool) -> None:
        self._end_step()
        if (evaluating := not track.steps.will_train) and track.steps.trained:
            return
        self._seen[evaluating] += 1
        if self._seen[evaluating] < self._due[evaluating] or len(self._unread) >= MAX_UNREAD or self._catalog.is_full:
            return
        if self._torch.autograd._profiler_enabled():  # it slows every operator
            return
        gap = min(max(SHORTEST_GAP, int(self._seen[evaluating] * GAP_SHARE)), LONGEST_GAP)
        self._due[evaluating] = self._seen[evaluating] + (self._session.options.layers_every or gap)
        self.hooks = StepHooks(track, self._catalog, self._guard, self._torch, not self._has_dataflow[evaluating])
        self._has_dataflow[evaluating] = True
        self._observer = self._guard.guarded(self.hooks.observe)
        track.add_observer(self._observer)
        track.profiles_layers = True
        track.stream.add(PROFILED_STEPS, self.hooks.step.time)

    def close(self) -> None:
        self._end_step()
        unmatched = [f"--leaf {name}" for name in sorted(self._catalog.unmatched_leaves)]
        unmatched += [f"--probe {part}={name}" for part, name in self._unmatched_probes.items()]
        if unmatched and self._any_read:
            self._session.writer.note(notes.Unmatched(unmatched))

    def _end_step(self) -> None:
        hooks, self.hooks = self.hooks, None
        if hooks is not None and self._observer is not None:
            hooks.track.drop_observer(self._observer)
            hooks.track.profiles_layers, self._observer = False, None
            hooks.step.pass_ends()
            if hooks.step.calls and not hooks.step.is_spoilt:
                self._unread.append((hooks.track, hooks.step, hooks.dataflow))
            elif hooks.dataflow:
                self._has_dataflow = [False, False]
        while self._unread:
            track, step, dataflow = self._unread[0]
            with track.profiling():
                if (times := step.times()) is None:
                    return
                self._write(track, step, dataflow, *times)
            del self._unread[0]

    def _write(
        self, track: Track, step: ProfiledStep, dataflow: Dataflow | None, forward: list[int], backward: list[int]
    ) -> None:
        number, self._any_read = next(self._numbers), True
        own = [[0, 0] for _ in range(len(step.calls) + 1)]  # the last is OUTSIDE
        for segment, call in enumerate(step.segments):
            own[call][0] += forward[segment]
            own[call][1] += backward[segment]
        if dataflow is not None:
            self._session.writer.note(dataflow.note(number))
        for each, times in zip(step.calls, own, strict=False):
            track.stream.add(LAYER_CALLS, number, each.layer.id, each.parent, *times, each.nbytes)
        totals = {"probed_steps": 1}
        for name, ranges in find_parts(step, self._session.options.probes).items():
            ahead, back = (sum(sum(times[part.start : part.stop]) for part in ranges) for times in (forward, backward))
            track.stream.add(LAYER_PROBES, number, PROBE_NAMES.index(name), ahead, back)
            totals.update({f"{name}_forward": ahead, f"{name}_both": ahead + back})
            self._unmatched_probes.pop(name, None)
        track.stream.add(LAYER_STEPS, number, step.time, len(step.calls), step.trained, *own[OUTSIDE])
        self._session.totals.add(**totals)
