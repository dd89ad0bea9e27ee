"""What one thread is doing."""

from __future__ import annotations

from collections import deque
from time import monotonic_ns
from typing import Any

from unstall.capture.devices import Device
from unstall.capture.steps import StepCounter
from unstall.capture.threads import ThreadHandle
from unstall.capture.worker_output import WorkerOutput
from unstall.store.format import BEGINS, MARK_SHIFT
from unstall.store.tables import DEVICE_PROGRESS, Activity, Stage
from unstall.store.writer import BUFFER_MARKS, Writer

LOADING = frozenset({Activity.PULL, Activity.ITER, Activity.TEARDOWN})
# Where a model call, a backward pass or an update is the loop's own, and not part of something larger.
TOP_LEVEL = frozenset({Activity.OTHER, Activity.COMPILED})
_USEFUL = frozenset(
    {Activity.FORWARD, Activity.LOSS, Activity.COMPILED, Activity.BACKWARD, Activity.UPDATE, Activity.GRADIENTS}
)
MAX_PENDING_EVENTS = 4096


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
        self._pending: deque[tuple[int, object]] = deque()
        self._marks = self.stream.marks
        self._origin = writer.origin

    @property
    def is_worth_sampling(self) -> bool:
        return self.stage != Stage.NONE if self.is_worker else self.activity not in _USEFUL

    def enter(self, activity: int) -> tuple[Track, int]:
        """Begin an activity, and return what `leave` needs to end it."""
        outer, self.activity = self.activity, activity
        if len(self._marks) < BUFFER_MARKS:
            self._marks.append((monotonic_ns() - self._origin) << MARK_SHIFT | BEGINS | activity)
        else:
            self.stream.dropped += 1
        return self, outer

    def resume(self, outer: int) -> None:
        now = monotonic_ns()
        if len(self._marks) < BUFFER_MARKS:
            self._marks.append((now - self._origin) << MARK_SHIFT | outer)
        else:
            self.stream.dropped += 1
        ended, self.activity = self.activity, outer
        if self.device is not None and ended in _USEFUL and len(self._pending) < MAX_PENDING_EVENTS:
            event = self.device.record()
            if event is not None:
                self._pending.append((now, event))

    def collect_device_events(self) -> None:
        while self.device is not None and self._pending:
            queued, event = self._pending[0]
            done = self.device.finished_at(event)
            if done is None:
                return
            self._pending.popleft()
            self.stream.add(DEVICE_PROGRESS, queued, done)


def leave(token: tuple[Track, int], _result: object = None, _error: object = None) -> None:
    token[0].resume(token[1])
