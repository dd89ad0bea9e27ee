"""Samples the loop and the forward pass: a CPU timer finds the lines that compute, a thread those that block."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType

from unstall.capture.hooking.guard import Guard
from unstall.capture.sampling.cpu_timer import CpuTimer
from unstall.capture.sampling.kinds import CodeKinds
from unstall.capture.sampling.periodic import PeriodicThread, uneven
from unstall.capture.sampling.threads import ThreadHandle
from unstall.capture.state.stacks import StackTable, lines_of
from unstall.capture.state.track import Track
from unstall.store.tables import SAMPLES
from unstall.store.writer import Writer
from unstall.timeline.codes import Activity, Stage, ThreadState

# How well a line's share is known depends on the number of samples, not on their rate. So both kinds begin often, and
# grow rarer in step with the process's age.
SHORTEST_SLICE_NS, LONGEST_SLICE_NS = 7_000_000, 112_000_000
SLICES_BEFORE_DOUBLING = 300
SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.01, 0.1
LOOKS_BEFORE_SLOWING = 400
# Each look of the thread's takes the GIL from the job, and finds nothing while the job computes without a break.
# So the pause doubles, up to a limit, after each look at a time in which the job was this much on CPU,
# or at a worker that has nothing to do.
COMPUTING_SHARE = 0.9
LONGEST_REST = 4  # in pauses
NEVER_BLOCKED_SHARE = 0.98  # what is left is too little for even a minor finding
# Waking later than this, we waited for the GIL, and get it just when its holder blocks: a biased moment.
ON_TIME_NS = 500_000
BUSY_SHARE = 0.1
MAX_OTHER_THREADS = 32
_MAY_BE_TENSOR_WORK = frozenset({Activity.OTHER, Activity.FORWARD, Activity.LOSS})


class Sampler:
    def __init__(self, guard: Guard, writer: Writer, stacks: StackTable, tracks: Callable[[], Iterable[Track]]) -> None:
        self.thread = PeriodicThread(self._pause, guard.guarded(self._sample_all))
        self.own_cpu_ns = 0
        self.on_blocked_fetch: Callable[[Track], object] = lambda *_: None
        self._timer = CpuTimer(guard.guarded(self._sample_on_cpu))
        self._writer = writer
        self._stacks = stacks
        self._tracks = tracks
        self._kinds = CodeKinds()
        self._main: Track | None = None
        self._main_cpu = self._process_cpu = 0
        self._slice_ns, self._slices = SHORTEST_SLICE_NS, 0
        self._rest, self._uneven = 1, uneven()
        self._started = self._sampled_at = time.monotonic_ns()
        self._cpu_seen: dict[int, float] = {}

    def watch_current_thread(self, track: Track) -> None:
        if threading.current_thread() is threading.main_thread():
            self._main, self._main_cpu = track, time.thread_time_ns()
            self._sampled_at = time.monotonic_ns()  # the session may be much older than its first track
            self._timer.start(track.thread, SHORTEST_SLICE_NS)

    def stop(self) -> None:
        self._timer.stop()
        self.thread.stop(timeout=0.1)
        self.release_signal()

    def set_timer(self, is_on: bool) -> None:
        self._timer.set_slice(self._slice_ns if is_on else 0)

    def release_signal(self) -> None:
        with contextlib.suppress(ValueError):  # off the main thread the handler stays, and does nothing
            self._timer.release_signal()

    def _pause(self) -> float:
        return mean_pause_s((self._sampled_at - self._started) / 1e9, self._rest) * next(self._uneven)

    def _sample_on_cpu(self, frame: FrameType | None) -> None:
        cpu = time.thread_time_ns()
        used, self._main_cpu = cpu - self._main_cpu, cpu
        track = self._main
        if track is not None and track.is_worth_sampling:
            stage = self._stage(track, frame, is_blocked=False)
            if stage == Stage.TENSORS and not _is_grad_enabled():  # only the thread itself can ask
                stage = Stage.TENSORS_WITHOUT_GRAD
            self._add(track.thread, frame, used, ThreadState.ON_CPU, stage)
        self._slices += 1
        if self._slice_ns < LONGEST_SLICE_NS and self._slices >= SLICES_BEFORE_DOUBLING:
            self._slice_ns, self._slices = 2 * self._slice_ns, 0
            self.set_timer(is_on=True)

    def _sample_all(self, late_ns: int) -> None:
        now = time.monotonic_ns()
        elapsed, self._sampled_at = now - self._sampled_at, now
        tracks = list(self._tracks())
        seen, self._cpu_seen = self._cpu_seen, {}
        used = {track.thread.ident: self._cpu_since(track.thread, seen) for track in tracks}
        busy_beside = self._sample_other_threads(used, seen, elapsed)
        for track in tracks:
            thread = track.thread
            rivals = busy_beside or any(cpu > BUSY_SHARE * elapsed for key, cpu in used.items() if key != thread.ident)
            if rivals and late_ns > ON_TIME_NS and not used[thread.ident] > elapsed / 2 and thread.is_waiting_for_gil():
                self._add(thread, _frame_of(thread), elapsed, ThreadState.WAITING_FOR_GIL, track.stage)
            elif track.is_worth_sampling:
                self._sample_track(track, elapsed, used[thread.ident], late_ns)
            elif rivals and used[thread.ident] > BUSY_SHARE * elapsed:
                self._add(thread, _frame_of(thread), used[thread.ident], ThreadState.BESIDE, track.stage)
        is_alone = tracks == [self._main] and not busy_beside and self._timer.is_running
        can_rest = is_alone and _shows_nothing(tracks[0], self._computed(tracks[0], used), elapsed)
        self._rest = min(2 * self._rest, LONGEST_REST) if can_rest else 1
        self.own_cpu_ns = time.thread_time_ns()

    def _computed(self, track: Track, used: dict[int, float]) -> float:
        """The CPU time since the last look. On a device, backward passes run on a thread of autograd's."""
        if track.device is None:
            return used[track.thread.ident]
        before, self._process_cpu = self._process_cpu, time.process_time_ns()
        return self._process_cpu - before

    def _sample_track(self, track: Track, elapsed: int, cpu: float, late_ns: int) -> None:
        has_timer = track is self._main and self._timer.is_running
        if has_timer and cpu > NEVER_BLOCKED_SHARE * elapsed:
            return
        thread, frame = track.thread, _frame_of(track.thread)
        asleep = thread.is_asleep()
        if asleep is not False and (late_ns < ON_TIME_NS or not cpu > BUSY_SHARE * elapsed):
            is_in_loop = has_timer and track.activity in _MAY_BE_TENSOR_WORK
            if is_in_loop and cpu > BUSY_SHARE * elapsed and thread.is_waiting_for_gil():
                return  # a short operator gave us the GIL and has ended; the timer counts that time
            weight, state = float(elapsed), ThreadState.BLOCKED
        elif cpu > 0 and not has_timer:
            if asleep and thread.system_call() and not thread.is_waiting_for_gil():
                # It gave us the GIL by blocking, so its CPU time went to some line before this one.
                weight, state = max(0, elapsed - cpu), ThreadState.BLOCKED
            else:
                weight, state = elapsed if cpu > elapsed / 2 else cpu, ThreadState.ON_CPU
        else:
            return
        # Reading a function's bytecode takes a while the first time, and the thread may move on meanwhile.
        now, lines = time.monotonic_ns(), lines_of(frame)
        stage = self._stage(track, frame, state == ThreadState.BLOCKED)
        if frame is not None:
            self._writer.stream(thread.native_id).add(SAMPLES, now, weight, self._stacks.number(lines), state, stage)
        if stage == Stage.FETCH and state == ThreadState.BLOCKED:
            self.on_blocked_fetch(track)

    def _stage(self, track: Track, frame: FrameType | None, is_blocked: bool) -> int:
        # Any child of multiprocessing begins as a worker that is starting, and stays so if it trains instead.
        is_in_loop = track.stage == Stage.NONE or (track.stage == Stage.START and track.steps.count > 0)
        if frame is None or not is_in_loop or track.activity not in _MAY_BE_TENSOR_WORK:
            return track.stage
        return self._kinds.of(frame, is_blocked)

    def _sample_other_threads(self, tracked: dict[int, float], seen: dict[int, float], elapsed: int) -> bool:
        """Record the job's other Python threads that used CPU, and say whether there were any."""
        any_busy = False
        for other in threading.enumerate()[:MAX_OTHER_THREADS]:
            if other.ident and other.native_id and other.ident not in tracked:
                thread = ThreadHandle(other.ident, other.native_id)
                cpu = self._cpu_since(thread, seen)
                if cpu > BUSY_SHARE * elapsed:
                    self._add(thread, _frame_of(thread), cpu, ThreadState.BESIDE, Stage.NONE)
                    any_busy = True
        return any_busy

    def _cpu_since(self, thread: ThreadHandle, seen: dict[int, float]) -> float:
        cpu = self._cpu_seen[thread.native_id] = thread.cpu_ns()
        return cpu - seen.get(thread.native_id, math.nan)

    def _add(self, thread: ThreadHandle, frame: FrameType | None, weight: float, state: int, stage: int) -> None:
        if frame is not None:
            stack = self._stacks.number(lines_of(frame))
            self._writer.stream(thread.native_id).add(SAMPLES, time.monotonic_ns(), weight, stack, state, stage)


def mean_pause_s(age_s: float, rest: int = 1) -> float:
    return min(LONGEST_PAUSE_S, rest * max(SHORTEST_PAUSE_S, age_s / LOOKS_BEFORE_SLOWING))


def _shows_nothing(track: Track, cpu: float, elapsed: int) -> bool:
    return cpu > COMPUTING_SHARE * elapsed or (track.is_worker and not track.is_worth_sampling)


def _is_grad_enabled() -> bool:
    return bool(getattr(sys.modules.get("torch"), "is_grad_enabled", bool)())


def _frame_of(thread: ThreadHandle) -> FrameType | None:
    return sys._current_frames().get(thread.ident)
