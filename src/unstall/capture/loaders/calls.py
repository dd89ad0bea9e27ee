"""Calls into a loader of any kind, as the thread that makes them sees them."""

from __future__ import annotations

from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture.loaders.detail import Detail
from unstall.capture.recorder import Recorder
from unstall.capture.state.journal import LONGEST
from unstall.capture.state.steps import Source
from unstall.capture.state.track import Track
from unstall.store.tables import EPOCHS
from unstall.timeline.codes import LOADING, UNKNOWN, Activity, Outcome


class Epoch(Source):
    def __init__(self, recorder: Recorder) -> None:
        self.id = next(recorder.epoch_ids)
        self.generation = self.loader = 0
        self.delivered: dict[int, int] = {}  # by worker
        self.dispatched: dict[int, int] = {}  # the worker of each open task, where torch does not say
        self.detail = Detail()
        self.quick_pull: Any = None

    def write(self, recorder: Recorder, loader: int, start: int, workers: int = 0, sampler: int = 0) -> None:
        self.loader = loader
        recorder.session.note_rank()
        recorder.hook_cuda()  # before the first batch is copied
        stack = recorder.session.stacks.here()
        row = self.id, loader, start, monotonic_ns(), self.generation, workers, sampler, stack
        recorder.track().stream.add(EPOCHS, *row)


class LoaderCall:
    """An iter(), next() or teardown in progress. One inside another belongs to the outer wait, and leaves no mark."""

    __slots__ = (
        "cpu",
        "epoch",
        "outer",
        "outer_call",
        "receive",
        "sampler",
        "stage",
        "start",
        "subject",
        "track",
        "worker",
    )

    def __init__(self, track: Track, activity: int, subject: Any, epoch: Epoch) -> None:
        self.track, self.subject, self.epoch = track, subject, epoch
        self.outer = None if track.activity in LOADING else track.enter(activity)
        self.outer_call, track.loader_call = track.loader_call, self
        self.sampler = self.receive = self.cpu = 0
        self.worker, self.stage = UNKNOWN, track.stage
        self.start = monotonic_ns()

    def end(self) -> int:
        now, track = monotonic_ns(), self.track
        track.loader_call, track.stage = self.outer_call, self.stage
        if self.outer is not None:
            track.switch(self.outer)
        return now


def begin_next(recorder: Recorder, epoch: Epoch) -> LoaderCall:
    track = recorder.local.track or recorder.track()
    if recorder.watches_next_calls and track.activity not in LOADING:
        recorder.next_call_begins(track)
    call = LoaderCall(track, Activity.NEXT, None, epoch)
    call.cpu = thread_time_ns()
    return call


def end_next(call: LoaderCall, _batch: object, error: BaseException | None) -> None:
    cpu = thread_time_ns() - call.cpu
    write_pull(call, call.end(), cpu, error)


def write_pull(call: LoaderCall, end: int, cpu: int, error: BaseException | None) -> None:
    track, epoch, nested = call.track, call.epoch, call.outer is None
    seq = epoch.delivered.get(call.worker, 0)
    epoch.detail.pulled(seq, end - call.start, cpu)
    if isinstance(error, StopIteration):
        outcome, epoch.finished = Outcome.END, True
    else:
        outcome, epoch.delivered[call.worker] = Outcome.BATCH if error is None else Outcome.ERROR, seq + 1
        if error is None and not nested:
            track.steps.pulled(epoch)
            track.latest_batch = epoch.id, call.worker, seq
    track.journal.pulls += epoch.id, call.start, end, outcome, nested, call.worker, seq, cpu, call.sampler, call.receive
    if nested and len(track.journal.pulls) > LONGEST:  # it made no mark, which is where that is seen to
        track.journal.pack()
