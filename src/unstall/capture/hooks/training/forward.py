"""Forward passes: calls to a module from outside any other."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice
from sys import _getframe
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.dynamo import when_first_used
from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.shortcuts import OTHER
from unstall.capture.state.track import Track
from unstall.store.format import BEGINS
from unstall.store.tables import INPUTS
from unstall.timeline.codes import Activity

_STOCK_CALL_USES = ("_compiled_call_impl", "_call_impl")
_MAX_REMEMBERED = 1024
FORWARD, LOSS = Activity.FORWARD, Activity.LOSS


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    original = torch.nn.Module.__call__
    is_stock = getattr(getattr(original, "__code__", None), "co_names", None) == _STOCK_CALL_USES
    is_tracing, is_grad_enabled, local = guard.is_tracing, torch.is_grad_enabled, recorder.local
    # The class of each module that was seen, by its id: of those with parameters, and of those with none.
    models: dict[int, type] = {}
    losses: dict[int, type] = {}
    inside_root = may_be_traced = False
    note_input = recorder.guard("inputs").guarded(Inputs(torch).note)

    def expect_tracing() -> None:
        nonlocal may_be_traced
        may_be_traced = True

    # This stands in for torch's own two-line function instead of wrapping it, so that a nested module
    # pays for no extra call. Dynamo must never read `inside_root`, or it would compile again when that changes.
    def call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not ((may_be_traced and is_tracing()) or inside_root):
            return shortcut(self, args, kwargs)
        if not is_stock:
            return original(self, *args, **kwargs)
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        return self._call_impl(*args, **kwargs) if kwargs else self._call_impl(*args)

    def shortcut(module: Any, args: Arguments, kwargs: Keywords) -> Any:
        """For a known model that gets a fresh batch, and a known loss that follows it. See shortcuts.py."""
        nonlocal inside_root
        if (track := local.track) is None or track.activity:
            return full(module, *args, **kwargs)
        try:
            if (now := monotonic_ns()) < track.quick_until:
                steps, key, activity = track.steps, id(module), OTHER
                kind: Any = type(module)
                if not steps.has_fresh_batch:
                    if steps.awaits_backward and losses.get(key) is kind:
                        activity = LOSS
                elif models.get(key) is kind:
                    caller, activity = _getframe(2), FORWARD
                    evaluating = not (is_grad_enabled() and module.training)
                    steps.begin((key, id(caller.f_code), caller.f_lasti), evaluating)
                    track.journal.steps += now, evaluating
                if activity:
                    track.mark((now, BEGINS | activity))
                    track.activity, inside_root = activity, True
        except Exception as error:  # noqa: BLE001
            guard.fail(error)
        if not track.activity:
            return full(module, *args, **kwargs)
        try:
            if kwargs or not is_stock or module._compiled_call_impl is not None:
                return original(module, *args, **kwargs)
            return module._call_impl(*args)
        finally:
            inside_root = False
            try:
                track.activity = OTHER
                track.mark((monotonic_ns(), OTHER))
            except Exception as error:  # noqa: BLE001
                guard.fail(error)

    def has_parameters(module: Any) -> bool:
        key, kind = id(module), type(module)
        if models.get(key) is not kind and losses.get(key) is not kind:
            if len(models) + len(losses) >= _MAX_REMEMBERED:
                models.clear()
                losses.clear()
            has_any = next(torch.nn.Module.parameters(module), None) is not None
            (models if has_any else losses)[key] = kind
            (losses if has_any else models).pop(key, None)
        return key in models

    def begin(track: Track | None, args: Arguments, kwargs: Keywords) -> int | None:
        nonlocal inside_root
        if track is not None and track.activity != OTHER:
            return None
        module = args[0]
        is_model = has_parameters(module)
        if track is None:
            # The autograd engine's own threads run forward again for activation checkpointing.
            if not is_model or torch._C._current_graph_task_id() != -1:
                return None
            track = recorder.track()
        steps, session = track.steps, recorder.session
        if not (is_model or steps.has_fresh_batch or steps.awaits_backward):
            return None  # there is no batch and no step that the call could belong to
        caller = _getframe(3).f_back
        site = (id(module), id(caller.f_code), caller.f_lasti) if caller else None
        evaluating = not (is_grad_enabled() and getattr(module, "training", False))  # a frozen module has none
        if steps.model_called(site, evaluating) if is_model else steps.loss_called(site, evaluating):
            session.begin_step(track, evaluating, module)
        if track is session.training:
            if is_model and not steps.is_fed:
                note_input(track, site, (*args[1:], *kwargs.values()))
            inside_root = not (track.probes_layers and recorder.guard("layers").on)
        return FORWARD if is_model else LOSS

    def end(_track: Track) -> None:
        nonlocal inside_root
        inside_root = False

    when_first_used(recorder, guard, expect_tracing)
    guard.on_removal(expect_tracing)
    full = guard.marking(recorder.around_modules(original), begin, end)
    guard.wrap(torch.nn.Module, "__call__", lambda _: call_module)


_MOST_ITEMS, _DEEPEST = 8, 3


class Inputs:
    """Counts a step's first call that builds a graph, and any repeat of it: later modules get the same samples."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._step = -1
        self._site: Hashable = None

    def note(self, track: Track, site: Hashable, arguments: tuple[Any, ...]) -> None:
        torch = self._torch
        if not torch.is_grad_enabled() or torch._C._get_tracing_state():  # a trace would record our calls
            return
        if track.steps.count != self._step:
            self._step, self._site = track.steps.count, site
        if site == self._site and (tensor := self._first_tensor(arguments, _DEEPEST)) is not None:
            track.stream.add(INPUTS, monotonic_ns(), tensor.size(0), tensor.numel())

    def _first_tensor(self, value: Any, depth: int) -> Any:
        """Only plain tensors and containers are looked into, so that none of the job's code runs."""
        if type(value) is self._torch.Tensor:
            return value if not value.is_nested and value.dim() else None
        items = dict.values(value) if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
        for item in islice(items, _MOST_ITEMS if depth else 0):
            if (tensor := self._first_tensor(item, depth - 1)) is not None:
                return tensor
        return None
