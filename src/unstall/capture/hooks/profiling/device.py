"""Finds the devices that a thread trains on, by its tensors, and follows them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from unstall.capture.accelerators.backend import Backend
from unstall.capture.accelerators.cuda import backend_of
from unstall.capture.accelerators.device import Device
from unstall.capture.accelerators.graphs import Graphs
from unstall.capture.accelerators.progress import Progress
from unstall.capture.accelerators.queue_sampler import QueueSampler
from unstall.capture.accelerators.streams import add_stream, hook_streams, streams_in_reach
from unstall.capture.accelerators.transfers import TransferHooks
from unstall.capture.accelerators.untimed import UntimedDevice
from unstall.capture.hooking.guard import Guard
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track

MOST_DEVICES = 16  # a sample of the queues has a bit for each
_MOST_MODELS = 64
_STREAM_SEARCH_STEPS = (2, 16)  # a model may make its streams in its first call


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    recorder.guard("transfers").is_tracing = guard.is_tracing
    finder = _Finder(recorder, guard, torch)
    recorder.hook_accelerator = guard.guarded(finder.hook_if_in_use)
    recorder.is_capturing = guard.guarded(finder.is_capturing)
    recorder.on_checked_step.append(guard.guarded(finder.find))
    recorder.find_device_by_loss = guard.guarded(finder.find_by_loss)


class _Finder:
    def __init__(self, recorder: Recorder, guard: Guard, torch: Any) -> None:
        self._recorder, self._guard, self._torch = recorder, guard, torch
        self._hooked: tuple[Backend, Graphs] | None = None  # torch allows a process one accelerator
        self._untimed: UntimedDevice | None = None
        self._cannot_time: set[str] = {"cpu", "meta"}
        self._models: set[tuple[int, int]] = set()  # those whose every parameter was looked at, and by which track

    def hook_if_in_use(self) -> None:
        """Until the job has initialised an accelerator, nothing of it is hooked or called."""
        if self._hooked is None:
            for name in ("cuda", "xpu", self._torch._C._get_privateuse1_backend_name()):
                if (backend := backend_of(self._torch, name)).is_initialized:
                    self._hook(backend)
                    return

    def is_capturing(self) -> bool:
        self.hook_if_in_use()
        return self._hooked is not None and self._hooked[0].is_initialized and self._hooked[1].is_capturing()

    def find(self, track: Track, model: Any) -> None:
        if model is not None:
            self._look_at(track, self._devices_of(track, model), model)
        elif track.device is None and track.steps.so_far > 1:  # a backward pass would have shown its device by now
            self._look_at_memory(track)
        if track.device is not None and track.steps.so_far in _STREAM_SEARCH_STEPS:
            for stream in streams_in_reach(self._torch, model):
                add_stream(track, stream)

    def find_by_loss(self, track: Track, losses: Iterable[Any]) -> None:
        if isinstance(loss := next(iter(losses), None), self._torch.Tensor):
            with self._torch._C.DisableTorchFunction():
                device = loss.device
            self._look_at(track, [device])

    def _devices_of(self, track: Track, model: Any) -> list[Any]:
        """Of all its parameters the first time, since a model may be split over devices. Later, only of the first."""
        key = id(model), id(track)
        if is_new := key not in self._models and len(self._models) < _MOST_MODELS:
            self._models.add(key)
        count = None if is_new else int(track.device is None)
        with self._torch._C.DisableTorchFunction():
            return [each.device for each in islice(self._torch.nn.Module.parameters(model), count)]

    def _look_at(self, track: Track, places: list[Any], model: Any = None) -> None:
        replicas = vars(model).get("device_ids") or () if isinstance(model, self._torch.nn.DataParallel) else ()
        for place in dict.fromkeys(places):
            if place.type not in self._cannot_time:
                for index in (place.index or 0, *replicas):
                    self._follow(track, place.type, index)
        session = self._recorder.session
        if places and track.device is None and track is session.training:
            if self._untimed is None or self._untimed.session is not session:  # a forked child has its own
                self._untimed = UntimedDevice(session)
            self._untimed.saw(places[0].type, is_timed=places[0].type not in self._cannot_time - {"cpu"})

    def _look_at_memory(self, track: Track) -> None:
        """For steps that show no tensor, such as a graph's replays. A job may initialise a GPU only to pin memory."""
        self.hook_if_in_use()
        if self._hooked is not None and (backend := self._hooked[0]).is_initialized:
            memory = backend.memory(index := backend.current_index())
            if memory is not None and memory.in_use > 0 and backend.name not in self._cannot_time:
                self._follow(track, backend.name, index)

    def _hook(self, backend: Backend) -> tuple[Backend, Graphs]:
        graphs, guard = Graphs(self._recorder, backend), self._recorder.guard("transfers")
        self._hooked = backend, graphs
        graphs.hook(self._guard)
        hook_streams(self._recorder, self._guard, backend)
        guard.guarded(TransferHooks(self._recorder, backend, graphs.is_capturing).hook)(guard)
        return self._hooked

    def _follow(self, track: Track, name: str, index: int) -> None:
        """From now on the thread's work is timed on this device too."""
        followed = [each.device.index for each in track.progress]
        if index in followed or len(followed) >= MOST_DEVICES or self.is_capturing():
            return
        backend = backend_of(self._torch, name)
        if (self._hooked is not None and self._hooked[0].name != name) or not backend.can_time(index):
            self._cannot_time.add(name)
            return
        backend, graphs = self._hooked or self._hook(backend)
        session, guard = self._recorder.session, self._guard
        progress = Progress(Device(backend, index, len(followed), graphs.is_capturing), track.stream, track.activity)
        track.follow(progress, guard, guard.guarded(progress.collect))
        session.totals.is_device_timed = True
        session.writer.note(backend.describe(index, len(followed)))
        if not followed:
            track.sample_useful_work()  # for the lines that launch too slowly
            session.run_beside(QueueSampler(guard, session, track, graphs).thread)
