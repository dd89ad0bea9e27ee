"""Forward passes: calls to a module from outside any other."""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import islice
from sys import _getframe
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track
from unstall.store.format import BEGINS
from unstall.store.tables import INPUTS, SHAPES
from unstall.timeline.codes import Activity

_STOCK_CALL_USES = ("_compiled_call_impl", "_call_impl")
_MAX_REMEMBERED = 1024
_UNSEEN = None, False
OTHER, FORWARD, LOSS = Activity.OTHER, Activity.FORWARD, Activity.LOSS  # OTHER is 0
_MOST_ITEMS, _DEEPEST = 8, 3
# Noting a shape takes a few microseconds, so quicker calls than this are left out until this many shapes were seen.
_SLOW_CALL_NS, _VARIED_SHAPES = 1_000_000, 4
_MOST_SHAPES = 4096


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    original = torch.nn.Module.__call__
    is_stock = getattr(getattr(original, "__code__", None), "co_names", None) == _STOCK_CALL_USES
    is_tracing, is_grad_enabled = guard.is_tracing, torch.is_grad_enabled
    local, meter, call = recorder.local, recorder.meter, recorder.around_modules(original)
    is_direct = is_stock and call is original
    known: dict[int, tuple[type, bool]] = {}  # by a module's id: its class, and whether it has parameters
    inside_root = False
    inputs = Inputs(torch)
    note_input, note_shape = (recorder.guard("inputs").guarded(each) for each in (inputs.note, inputs.note_shape))

    # This stands in for torch's own two-line function instead of wrapping it, so that a nested module
    # pays for no extra call. Dynamo must never read `inside_root`, or it would compile again when that changes.
    def call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((guard.is_wary and is_tracing()) or inside_root):
            return call_root(self, args, kwargs)
        if not is_stock:
            return original(self, *args, **kwargs)
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        return self._call_impl(*args, **kwargs) if kwargs else self._call_impl(*args)

    def call_root(module: Any, args: Arguments, kwargs: Keywords) -> Any:
        """As `Guard.marking` does, but with no call that packs arguments again."""
        nonlocal inside_root
        began, activity = meter.is_on and monotonic_ns(), OTHER
        try:
            track: Any = local.track or new_track_for(module)
            if track is not None and not track.activity and guard.on:
                steps, key = track.steps, id(module)
                kind, is_model = known.get(key, _UNSEEN)
                if kind is not type(module):
                    is_model = has_parameters(module)
                if is_model or steps.has_fresh_batch:
                    count_step(track, module, key, is_model, args, kwargs)
                if steps.awaits_backward or steps.has_fresh_batch:  # or it belongs to no step or batch
                    activity = FORWARD if is_model else LOSS
                    track.mark((start := monotonic_ns(), BEGINS | activity))
                    track.activity = activity
                    if track.next_check or track is recorder.session.training:
                        inside_root = not (track.profiles_layers and recorder.guard("layers").on)
        except Exception as error:  # noqa: BLE001
            activity = OTHER
            guard.fail(error)
        if not activity:
            return call(module, *args, **kwargs)
        try:
            if is_direct and not kwargs and module._compiled_call_impl is None:
                return module._call_impl(*args)
            return call(module, *args, **kwargs)
        finally:
            inside_root = False
            try:
                track.activity = OTHER
                track.mark((now := monotonic_ns(), OTHER))
                if now - start > inputs.shapes_from_ns and activity == FORWARD:
                    note_shape(track, start, key, (*args, *kwargs.values()))
                if now > track.next_check:
                    track.journal.pack_if_long()
                    meter.add(began, now - start)
            except Exception as error:  # noqa: BLE001
                guard.fail(error)

    def count_step(track: Track, module: Any, key: int, is_model: bool, args: Arguments, kwargs: Keywords) -> None:
        try:
            caller = _getframe(3)
            site = key, id(caller.f_code), caller.f_lasti
        except ValueError:  # it is called from C
            site = key, 0, 0
        steps = track.steps
        evaluating = not (is_grad_enabled() and getattr(module, "training", False))  # a frozen module has none
        in_eval_mode = evaluating and not is_grad_enabled() and not getattr(module, "training", True)
        if steps.model_called(site, evaluating, in_eval_mode) if is_model else steps.loss_called(site, evaluating):
            recorder.begin_step(track, evaluating, module)
        if is_model and not steps.is_fed and track is recorder.session.training:
            note_input(track, site, (*args, *kwargs.values()))

    def new_track_for(module: Any) -> Track | None:
        """The autograd engine's own threads get none. They run forward again for activation checkpointing."""
        is_own = guard.on and has_parameters(module) and torch._C._current_graph_task_id() == -1
        return recorder.track() if is_own else None

    def has_parameters(module: Any) -> bool:
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        kind, has_any = known.get(id(module), _UNSEEN)
        if kind is not type(module):
            has_any = next(torch.nn.Module.parameters(module), None) is not None
            known[id(module)] = type(module), has_any
        return has_any

    guard.wrap(torch.nn.Module, "__call__", lambda _: call_module)


class Inputs:
    """The size of what a model is given, which tells a step's work where no loader has counted its samples.

    It counts a step's first call that builds a graph, and any repeat of it: later modules get the same samples.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._step = -1
        self._site: Hashable = None
        self._shapes: dict[tuple[int, bool, Hashable], int] = {}
        self.shapes_from_ns: float = _SLOW_CALL_NS

    def note(self, track: Track, site: Hashable, arguments: tuple[Any, ...]) -> None:
        torch = self._torch
        if not torch.is_grad_enabled() or torch._C._get_tracing_state():  # a trace would record our calls
            return
        if track.steps.count != self._step:
            self._step, self._site = track.steps.count, site
        if site == self._site and (tensor := self._first_tensor(arguments, _DEEPEST)) is not None:
            track.stream.add(INPUTS, monotonic_ns(), tensor.size(0), tensor.numel())

    def note_shape(self, track: Track, start: int, module: int, arguments: tuple[Any, ...]) -> None:
        torch, shapes = self._torch, self._shapes
        if torch._C._get_tracing_state() or (tensor := self._first_tensor(arguments, _DEEPEST)) is None:
            return
        key = module, torch.is_grad_enabled(), tensor.size()
        if (number := shapes.get(key)) is None:
            number = shapes[key] = len(shapes)
            varies = sum(each[:2] == key[:2] for each in islice(reversed(shapes), _MOST_ITEMS)) >= _VARIED_SHAPES
            self.shapes_from_ns = math.inf if len(shapes) >= _MOST_SHAPES else 0 if varies else self.shapes_from_ns
        track.stream.add(SHAPES, start, number)

    def _first_tensor(self, value: Any, depth: int) -> Any:
        """Only plain tensors and containers are looked into, so that none of the job's code runs."""
        if type(value) is self._torch.Tensor:
            return value if not value.is_nested and value.dim() else None
        items = dict.values(value) if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
        for item in islice(items, _MOST_ITEMS if depth else 0):
            if (tensor := self._first_tensor(item, depth - 1)) is not None:
                return tensor
        return None
