"""What one thread is doing."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators.device import Device
from unstall.capture.accelerators.progress import Mark, Progress, Switch
from unstall.capture.sampling.threads import ThreadHandle
from unstall.capture.state.journal import Journal
from unstall.capture.state.steps import StepCounter
from unstall.store.format import BEGINS
from unstall.store.writer import Writer
from unstall.timeline.codes import USEFUL, Activity, Stage

_NOT_SAMPLED = (USEFUL - {Activity.FORWARD, Activity.LOSS}) | {Activity.PROFILER}

# Told of each change of activity: the old one, the new one, whether that begins or goes on, and when.
Observer = Callable[[int, int, bool, int], object]


_MAX_UNSENT = 256


class WorkerOutput:
    def __init__(self) -> None:
        self.generation = -1
        self._made = 0
        self._unsent: deque[tuple[int, int, int]] = deque(maxlen=_MAX_UNSENT)

    @property
    def position(self) -> tuple[int, int]:
        return self.generation, self._made

    def begin_generation(self) -> None:
        self.generation += 1
        self._made = 0

    def add(self, batch: object) -> int:
        seq, self._made = self._made, self._made + 1
        if batch is not None:
            self._unsent.append((id(batch), self.generation, seq))
        return seq

    def take(self, batch: object) -> tuple[int, int] | None:
        """The generation and number of a batch about to be sent. They go in the order that they were made."""
        if self._unsent and self._unsent[0][0] == id(batch):
            return self._unsent.popleft()[1:]
        return None


class Track:
    __slots__ = (
        *("thread", "stream", "journal", "mark", "steps", "is_worker", "output", "next_check", "activity", "stage"),
        *("observers", "_observed", "profiles_layers", "epoch", "cpu_reading", "cpu_stale_at", "tags", "latest_batch"),
        *("device", "progress", "_collectors", "_plain_mark", "_not_sampled"),
    )

    def __init__(self, writer: Writer, is_worker: bool) -> None:
        self.thread = ThreadHandle.current()
        self.stream = writer.stream(self.thread.native_id)
        self.steps = StepCounter()
        self.is_worker = is_worker
        self.output = WorkerOutput()
        self.next_check = 0  # until this instant a step gets only its row; see `Recorder.begin_step`
        # All that a worker does is inside a loader call.
        self.activity = Activity.NEXT if is_worker else Activity.OTHER
        self.stage = Stage.NONE
        self.observers: tuple[Observer, ...] = ()
        self._observed = self.activity
        self.profiles_layers = False
        self.epoch: Any = None  # of the loader that the thread is calling into
        self.cpu_reading = 0, 0  # an instant, and the thread's CPU clock then
        self.cpu_stale_at = 0
        self.tags: dict[int, float] | None = None  # of the batch being made, by name
        self.latest_batch: tuple[int, int, int] | None = None  # its epoch, worker and seq
        self.device: Device | None = None  # the first; None is the CPU, which finishes work as the host does
        self.progress: tuple[Progress, ...] = ()  # of each device, by its number
        self._collectors: list[Callable[[], object]] = []
        self._not_sampled = _NOT_SAMPLED
        self.journal = Journal(self.stream, writer.origin)
        # Takes an instant and a code. With no observer it is the list's own method, which costs far less than ours.
        self.mark: Mark = self.journal.marks.extend
        self._plain_mark: Mark = self.mark  # with the devices' events

    @property
    def is_worth_sampling(self) -> bool:
        return self.stage != Stage.NONE if self.is_worker else self.activity not in self._not_sampled

    def sample_useful_work(self) -> None:
        self._not_sampled = _NOT_SAMPLED - USEFUL

    def follow(self, progress: Progress, guard: Switch, collect: Callable[[], object]) -> None:
        self.device, self.progress = self.device or progress.device, (*self.progress, progress)
        self._collectors.append(collect)
        self._plain_mark = progress.marking(self._plain_mark, guard)
        self.mark = self._mark_and_tell if self.observers else self._plain_mark

    def collect_device_events(self) -> None:
        for collect in self._collectors:
            collect()

    def is_on_model_stream(self, activity: int) -> bool:
        """Asked at a copy or a collective. Every device must hear of it, so none is skipped."""
        return False not in [each.device.is_on_model_stream(activity) for each in self.progress]

    def enter(self, activity: int) -> int:
        """Begin an activity, and return the one that it interrupts.

        The hooks that run at every step write out this and `switch`: a call costs them as much as the rest.
        """
        self.mark((monotonic_ns(), BEGINS | activity))  # first: if a signal handler raises in it, none is left open
        outer, self.activity = self.activity, activity
        return outer

    def switch(self, activity: int) -> None:
        """Go back to an activity."""
        self.activity = activity
        self.mark((monotonic_ns(), activity))
        self.journal.pack_if_long()

    def add_observer(self, observer: Observer) -> None:
        self.observers += (observer,)
        self.mark, self._observed, self.next_check = self._mark_and_tell, self.activity, 0

    def drop_observer(self, observer: Observer) -> None:
        self.observers = tuple(each for each in self.observers if each is not observer)
        if not self.observers:
            self.mark = self._plain_mark

    def _mark_and_tell(self, mark: tuple[int, int]) -> None:
        self._plain_mark(mark)
        now, code = mark
        old, new = self._observed, code % BEGINS
        self._observed = new
        for observer in self.observers:
            observer(old, new, code != new, now)

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        """For slow work of ours, which must not be blamed on the job."""
        outer = self.enter(Activity.PROFILER)
        try:
            yield
        finally:
            self.switch(outer)


def leave(token: tuple[Track, int], _result: object = None, _error: object = None) -> None:
    """The `after` of a hook whose token is the track and the activity to go back to."""
    token[0].switch(token[1])


class PerThread(threading.local):
    track: Track | None = None
