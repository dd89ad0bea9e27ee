"""What one thread is doing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from unstall.capture.devices import Device
from unstall.capture.steps import StepCounter
from unstall.capture.threads import ThreadHandle
from unstall.capture.worker_output import WorkerOutput
from unstall.store.format import BEGINS, MARK_SHIFT
from unstall.store.tables import Activity, Stage
from unstall.store.writer import BUFFER_MARKS, Writer

GOES_ON = 0  # in place of BEGINS
LOADING = frozenset({Activity.PULL, Activity.ITER, Activity.TEARDOWN})
# Where a model call, a backward pass or an update is the loop's own, and not part of something larger.
TOP_LEVEL = frozenset({Activity.OTHER, Activity.COMPILED})
USEFUL = frozenset(
    {Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD, Activity.UPDATE, Activity.GRADIENTS}
)
_NOT_SAMPLED = USEFUL | {Activity.PROFILER}

# Told of each change of activity: the old one, the new one, whether that begins or goes on, and when.
Observer = Callable[[int, int, bool, int], object]


class Track:
    def __init__(self, writer: Writer, is_worker: bool) -> None:
        self.thread = ThreadHandle.current()
        self.stream = writer.stream(self.thread.native_id)
        self.steps = StepCounter()
        # All that a worker does is inside a loader call.
        self.activity = Activity.PULL if is_worker else Activity.OTHER
        self.stage = Stage.NONE
        self.is_worker = is_worker
        self.loader_call: Any = None
        self.tags: dict[int, float] | None = None  # of the batch being made, by name
        self.latest_pull: tuple[int, int, int] | None = None  # its epoch, worker and seq
        self.output = WorkerOutput()
        self.device: Device | None = None  # None is the CPU, which finishes work as the host does
        self.collect_device_events: Callable[[], object] = bool
        self.observers: tuple[Observer, ...] = ()
        self.probes_layers = False
        self.since = monotonic_ns()
        self.spent = [0] * Activity.COUNT  # nanoseconds on the host, by activity
        self.device_spent: list[int] | None = None
        self._not_sampled = _NOT_SAMPLED
        self._marks = self.stream.marks
        self._origin = writer.origin

    @property
    def is_worth_sampling(self) -> bool:
        return self.stage != Stage.NONE if self.is_worker else self.activity not in self._not_sampled

    def sample_useful_work(self) -> None:
        self._not_sampled = _NOT_SAMPLED - USEFUL

    def enter(self, activity: int, begins: int = BEGINS) -> tuple[Track, int]:
        """Begin an activity, and return what `leave` needs to end it. It runs a dozen times a step."""
        now = monotonic_ns()
        old = self.activity
        self.activity = activity
        self.spent[old] += now - self.since
        self.since = now
        if len(self._marks) < BUFFER_MARKS:
            self._marks.append((now - self._origin) << MARK_SHIFT | (begins | activity))
        else:
            self.stream.dropped += 1
        if self.observers:
            for observer in self.observers:
                observer(old, activity, begins != 0, now)
        return self, old

    def resume(self, outer: int) -> None:
        self.enter(outer, GOES_ON)

    def drop_observer(self, observer: Observer) -> None:
        self.observers = tuple(each for each in self.observers if each is not observer)

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        """For slow work of ours, which must not be blamed on the job."""
        _, outer = self.enter(Activity.PROFILER)
        try:
            yield
        finally:
            self.resume(outer)


def leave(token: tuple[Track, int], _result: object = None, _error: object = None) -> None:
    token[0].enter(token[1], GOES_ON)
