"""`--trace`: torch.profiler over a window of steps, with our phases marked in it."""

from __future__ import annotations

import multiprocessing.process
import os
import threading
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.hooks.profiling.trace_file import export_masked
from unstall.capture.recorder import Recorder
from unstall.capture.state import identity
from unstall.capture.state.session import Session
from unstall.capture.state.track import Track
from unstall.store import notes
from unstall.store.folders import TRACES
from unstall.store.tables import PROFILED_STEPS
from unstall.timeline import facts
from unstall.timeline.codes import Activity

OPERATORS_KEPT = 30
MOST_UNTRAINED_STEPS = 2  # in a row, as when an agent acts between its updates
MAX_NAME_LENGTH = 200
_STEP_RANGE = "ProfilerStep#"  # the name by which other tools find steps
_PHASE_RANGE = "unstall::"
_PHASES = {code: _PHASE_RANGE + name.lower() for name, code in vars(Activity).items() if name.isupper()}
_PHASES |= {Activity.NEXT: _PHASE_RANGE + "pull", Activity.COLLECTIVE: _PHASE_RANGE + "peers"}  # as documented


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    if not recorder.options.trace:
        return
    tracers: list[_Tracer] = []
    users_profiler_seen = False

    def make(session: Session) -> _Tracer:
        tracers[:] = [_Tracer(session, guard, torch, recorder)]
        if users_profiler_seen:
            tracers[0].give_way()
        return tracers[0]

    def before_any_profiler(_args: Arguments, _kwargs: Keywords) -> None:
        """Two profilers at once raise nothing, and leave one of them empty."""
        nonlocal users_profiler_seen
        track = recorder.local.track
        if track is None or track.activity != Activity.PROFILER:
            users_profiler_seen = True
            for tracer in tracers:
                tracer.give_way()

    def in_child(_args: Arguments, _kwargs: Keywords) -> None:
        """A worker forked during a trace would gather events for as long as it lives, and never write them."""
        if any(tracer.is_running for tracer in tracers):
            torch.autograd._enable_record_function(False)

    def as_thread_ends(_args: Arguments, _kwargs: Keywords) -> None:
        for tracer in tracers:
            if tracer.is_running_here:
                tracer.close()

    if hasattr(threading.Thread, "_delete"):
        guard.hook(threading.Thread, "_delete", as_thread_ends)
    guard.hook(multiprocessing.process.BaseProcess, "_bootstrap", in_child)
    profilers = torch.autograd.profiler
    for owner, name in (("profile", "_prepare_trace"), ("emit_nvtx", "__enter__"), ("emit_itt", "__enter__")):
        guard.hook(getattr(profilers, owner), name, before_any_profiler)
    recorder.watch_steps(guard, make)


class _Tracer:
    def __init__(self, session: Session, guard: Guard, torch: Any, recorder: Recorder) -> None:
        self._session, self._torch, self._recorder = session, torch, recorder
        self._observer = guard.guarded(self._mark_phase)
        self._steps = self._cycle = self._recorded = self._untrained = 0
        self._is_closed = False
        self._track: Track | None = None
        self._profile: Any = None
        self._ranges: list[Any] = []  # the step's, then those of the phases within it

    @property
    def is_running(self) -> bool:
        return self._profile is not None

    @property
    def is_running_here(self) -> bool:
        return self.is_running and self._track is not None and self._track.thread.ident == threading.get_ident()

    def step_begins(self, track: Track, _evaluating: bool) -> None:
        if (
            self._recorder.is_capturing()
        ):  # starting or stopping a trace synchronises, which would break the job's graph
            return
        if self._is_closed or (self.is_running and not self.is_running_here):
            self.close()
            return
        options = self._session.options
        cycle, place = divmod(self._steps, options.trace_wait + options.trace_warmup + options.trace_active)
        if place == 0 and self._profile is not None:
            self._stop()
        if not track.steps.will_train and (track.steps.trained or self._recorder.has_optimizer):
            self._pass_over(track)
            return
        self._steps, self._untrained = self._steps + 1, 0
        if place == options.trace_wait and self._cycle == cycle < options.trace_repeat:
            self._prepare(track)
        if self._profile is None:
            return
        track.stream.add(PROFILED_STEPS, monotonic_ns())
        if place == options.trace_wait + options.trace_warmup:
            with track.profiling():
                self._profile.start_trace()
            track.add_observer(self._observer)
        if place >= options.trace_wait + options.trace_warmup:
            self._recorded += 1
            self._end_ranges()
            self._begin_range(f"{_STEP_RANGE}{self._steps}")

    def _pass_over(self, track: Track) -> None:
        """A step that does not train. A few belong to the training step before them; more end the trace early."""
        self._untrained += 1
        if self._profile is not None:
            track.stream.add(PROFILED_STEPS, monotonic_ns())
            if self._recorded and self._untrained > MOST_UNTRAINED_STEPS:
                self._stop()

    def give_way(self) -> None:
        if self._session.is_closed or self._is_closed:
            return
        if self._cycle < self._session.options.trace_repeat:
            self._session.writer.note(notes.TraceYielded())
        self.close()

    def close(self) -> None:
        """Stopping a profiler from another thread than its own crashes the process, so that waits for a step."""
        self._is_closed = True
        if self.is_running_here:
            self._stop()

    def _prepare(self, track: Track) -> None:
        torch = self._torch
        if torch.autograd._profiler_enabled():
            self.give_way()
            return
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU]
        if torch.cuda.is_initialized() and kinds.CUDA in torch.profiler.supported_activities():
            activities.append(kinds.CUDA)
        with track.profiling():
            profile = torch.profiler.profile(activities=activities)
            profile.prepare_trace()
        self._profile, self._track, self._recorded = profile, track, 0

    def _stop(self) -> None:
        profile, track, self._profile = self._profile, self._track, None
        assert track is not None
        self._cycle += 1
        track.drop_observer(self._observer)
        self._end_ranges()
        with track.profiling():
            if not self._recorded:  # one that was only prepared cannot be stopped
                profile.start_trace()
            profile.stop_trace()
            if self._recorded:
                self._save(profile)

    def _save(self, profile: Any) -> None:
        rank, folder, writer = identity.this_rank(), self._session.options.folder, self._session.writer
        # A folder for each cycle, since HolisticTraceAnalysis takes every file in one for a rank.
        name = os.path.join(TRACES, f"cycle{self._cycle}", f"rank{rank.rank if rank else 0}")
        if os.path.exists(os.path.join(folder, f"{name}.json.gz")):
            name += f"-{os.getpid()}"
        path = os.path.join(folder, f"{name}.json.gz")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        export_masked(profile, path)
        writer.note(facts.Trace(f"{name}.json.gz", self._cycle, self._recorded))
        for operator in _top_operators(profile.key_averages(), self._torch.autograd.DeviceType.CPU):
            writer.note(operator)

    def _mark_phase(self, _old: int, new: int, begins: bool, _now: int) -> None:
        if begins:
            self._begin_range(_PHASES[new])
        else:
            self._end_ranges(keep=max(1, len(self._ranges) - 1))

    def _begin_range(self, name: str) -> None:
        self._ranges.append(self._torch.profiler.record_function(name).__enter__())

    def _end_ranges(self, keep: int = 0) -> None:
        while len(self._ranges) > keep:
            self._ranges.pop().__exit__(None, None, None)


def _top_operators(averages: Any, host: object) -> list[facts.Operator]:
    """By their own time: on the device where any was spent there, and on the host."""
    operators = [
        facts.Operator(
            each.key[:MAX_NAME_LENGTH],
            each.count,
            each.self_cpu_time_total / 1e6,
            each.self_device_time_total / 1e6,
            each.device_type != host,
        )
        for each in averages
        if not each.key.startswith((_STEP_RANGE[:-1], _PHASE_RANGE)) and not getattr(each, "is_user_annotation", False)
    ]
    by_host = sorted(operators, key=lambda each: -each.host_s)[:OPERATORS_KEPT]
    by_device = sorted(operators, key=lambda each: -each.device_s)[: 2 * OPERATORS_KEPT]
    return list(dict.fromkeys([*by_host, *(each for each in by_device if each.device_s)]))
