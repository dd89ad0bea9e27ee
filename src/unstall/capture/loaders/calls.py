"""Calls into a loader of any kind, as the thread that makes them sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture.hooking.guard import Function, Guard
from unstall.capture.loaders.detail import SLOW_CALL_NS, Detail
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import Source
from unstall.capture.state.track import Track
from unstall.store.format import BEGINS
from unstall.store.tables import EPOCHS
from unstall.timeline.codes import LOADING, UNKNOWN, Activity, Outcome

# The CPU clock takes a system call. Among quick batches it is read before a call only if the last reading is older
# than this, and after one only if that was slow. So a slow call may be charged with this much of an earlier wait.
STALE_NS = 2_000_000
_NEXT, _NEXT_BEGINS, _BATCH, _END = Activity.NEXT, BEGINS | Activity.NEXT, Outcome.BATCH, Outcome.END


class Epoch(Source):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.id = next(recorder.epoch_ids)
        self.generation = self.loader = 0
        self.delivered: dict[int, int] = {}  # by worker
        self.dispatched: dict[int, int] = {}  # the worker of each open task, where torch does not say
        self.detail = Detail()
        # Of the call in progress: nanoseconds in the sampler and in unpickling, and the worker that delivered.
        self.sampler = self.receive = 0
        self.worker = UNKNOWN

    def write(self, recorder: Recorder, loader: int, start: int, workers: int = 0) -> None:
        self.loader = loader
        recorder.session.note_rank()
        recorder.hook_accelerator()  # before the first batch is copied
        stack = recorder.session.stacks.here()
        row = self.id, loader, start, monotonic_ns(), self.generation, workers, self.sampler, stack
        recorder.track().stream.add(EPOCHS, *row)


class LoaderCall:
    """An iter() or a teardown in progress. One inside another call belongs to the outer wait, and leaves no mark."""

    def __init__(self, track: Track, activity: int, subject: Any, epoch: Epoch) -> None:
        self.track, self.subject, self.epoch = track, subject, epoch
        self._outer = None if track.activity in LOADING else track.enter(activity)
        self._outer_epoch, self._stage, track.epoch = track.epoch, track.stage, epoch
        self.start = monotonic_ns()

    def end(self) -> int:
        now, track = monotonic_ns(), self.track
        track.epoch, track.stage = self._outer_epoch, self._stage
        if self._outer is not None:
            track.switch(self._outer)
        return now


def recording_next(
    recorder: Recorder,
    guard: Guard,
    original: Callable[[Any], Any],
    epochs: Mapping[int, Epoch],
    prepare: Callable[[Any], Epoch | None],
    at_end: Callable[[Epoch, Any], object] | None = None,
) -> Function:
    """The hook on an iterator's `__next__`. It runs at every step, so it keeps its state in locals and calls little.

    `epochs` are by their iterators' ids. `prepare` gives the epoch before any call but a quick one.
    """
    is_tracing, local, meter = guard.is_tracing, recorder.local, recorder.meter

    def hooked(iterator: Any) -> Any:
        if guard.is_wary and (is_tracing() or not guard.on):
            return original(iterator)
        began = meter.is_on and monotonic_ns()
        try:
            epoch = epochs.get(id(iterator))
            if not (is_quick := epoch is not None and epoch.detail.may_skip):
                epoch = prepare(iterator)
            if epoch is not None:
                track = local.track or recorder.track()
                outer, outer_epoch, stage = track.activity, track.epoch, track.stage
                is_nested = outer in LOADING
                if recorder.watches_next_calls and not is_nested:
                    recorder.next_call_begins(track)
                start, reading = monotonic_ns(), track.cpu_reading
                if not is_quick or start > track.cpu_stale_at:
                    reading = track.cpu_reading = start, thread_time_ns()
                    track.cpu_stale_at = start + STALE_NS
                if not is_nested:
                    track.mark((start, _NEXT_BEGINS))
                    track.activity = _NEXT
                track.epoch, epoch.worker = epoch, UNKNOWN
                epoch.sampler = epoch.receive = 0
        except Exception as error:  # noqa: BLE001
            epoch = None
            guard.fail(error)
        if epoch is None:
            return original(iterator)
        outcome = _BATCH
        try:
            return original(iterator)
        except BaseException as raised:
            outcome = Outcome.END if isinstance(raised, StopIteration) else Outcome.ERROR
            raise
        finally:
            try:
                track.activity, track.epoch, track.stage = outer, outer_epoch, stage
                end, worker = monotonic_ns(), epoch.worker
                seq, took = epoch.delivered.get(worker, 0), end - start
                if not is_nested:
                    track.mark((end, outer))
                    if outcome == _BATCH:
                        track.steps.batch_taken(epoch)
                        track.latest_batch = epoch.id, worker, seq
                if is_quick and took < SLOW_CALL_NS:
                    cpu = took * epoch.detail.cpu_share
                else:
                    off_cpu = max(0, end - reading[0] - (thread_time_ns() - reading[1]))
                    epoch.detail.call_ended(seq, took, cpu := max(0, took - off_cpu))
                row = epoch.id, start, end, outcome, is_nested, worker, seq, cpu, epoch.sampler, epoch.receive
                track.journal.next_calls += row
                if outcome != _END:
                    epoch.delivered[worker] = seq + 1
                else:
                    epoch.finished = True
                    if at_end is not None:
                        at_end(epoch, iterator)
                if end > track.next_check:
                    track.journal.pack_if_long()
                    meter.add(began, took)
            except Exception as error:  # noqa: BLE001
                guard.fail(error)

    return hooked
