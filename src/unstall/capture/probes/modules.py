"""Forward passes: calls to a module from outside any other."""

from __future__ import annotations

import functools
import sys
from typing import Any

from unstall.capture.guard import Arguments, Keywords, Probe
from unstall.capture.recorder import Recorder
from unstall.capture.track import GOES_ON, Track
from unstall.store.tables import Activity

_STOCK_CALL_USES = ("_compiled_call_impl", "_call_impl")
_MAX_REMEMBERED = 1024


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    original = torch.nn.Module.__call__
    is_stock = getattr(getattr(original, "__code__", None), "co_names", None) == _STOCK_CALL_USES
    is_tracing, is_grad_enabled = probe.is_tracing, torch.is_grad_enabled
    local = recorder.local
    has_parameters: dict[int, tuple[type, bool]] = {}
    inside_root = False

    # This stands in for torch's own two-line function instead of wrapping it, so that a nested module
    # pays for one test and no extra call.
    def call_module(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_tracing() or inside_root):
            return call_root(self, *args, **kwargs)
        if not is_stock:
            return original(self, *args, **kwargs)
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **kwargs)
        return self._call_impl(*args, **kwargs) if kwargs else self._call_impl(*args)

    def look_into(module: Any) -> tuple[type, bool]:
        if len(has_parameters) >= _MAX_REMEMBERED:
            has_parameters.clear()
        known = has_parameters[id(module)] = type(module), next(module.parameters(), None) is not None
        return known

    def before(args: Arguments, _: Keywords) -> tuple[Track, int] | None:
        nonlocal inside_root
        module, track = args[0], local.track
        if track is not None and track.activity != Activity.OTHER:
            return None
        known = has_parameters.get(id(module))
        is_model = (known if known is not None and known[0] is type(module) else look_into(module))[1]
        if track is None:
            # The autograd engine's own threads run forward again for activation checkpointing.
            if not is_model or torch._C._current_graph_task_id() != -1:
                return None
            track = recorder.track()
        caller = sys._getframe(2).f_back
        site = (id(module), id(caller.f_code), caller.f_lasti) if caller else None
        evaluating = not (is_grad_enabled() and module.training)
        if is_model:
            activity, begins_step = Activity.FORWARD, track.steps.model_called(site, evaluating)
        elif track.steps.has_work:
            activity, begins_step = Activity.LOSS, track.steps.loss_called(site, evaluating)
        else:
            return None
        session = recorder.session
        if begins_step:
            session.begin_step(track, evaluating, module)
        if track is session.trainer:
            inside_root = not (track.probes_layers and recorder.probe("layers").on)
        return track.enter(activity)

    def after(token: tuple[Track, int], _result: object, _error: object) -> None:
        nonlocal inside_root
        inside_root = False
        token[0].enter(token[1], GOES_ON)

    call_root = probe.around(recorder.around_modules(original), before, after)
    probe.replace(torch.nn.Module, "__call__", functools.wraps(original)(call_module))
