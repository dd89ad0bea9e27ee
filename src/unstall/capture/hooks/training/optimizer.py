"""Optimizer updates, and the work on gradients that goes with them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.hooking.patching import picklable_by_value, stand_in
from unstall.capture.recorder import Recorder
from unstall.capture.state.steps import TOP_LEVEL, StepCounter
from unstall.capture.state.track import Track
from unstall.timeline.codes import Activity

_CLIPPERS = ["clip_grad_norm_", "clip_grad_value_"]
_UPDATE, _GRADIENTS = Activity.UPDATE, Activity.GRADIENTS
_CAN_UPDATE = TOP_LEVEL | {Activity.GRADIENTS}  # a scaler calls the optimizer


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    _hook_updates(recorder, guard, sys.modules["torch.optim.optimizer"])

    def begin(track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        return _GRADIENTS if track is not None and track.activity in TOP_LEVEL else None

    for owner, names in (
        (torch.optim.Optimizer, ["zero_grad"]),
        (torch.nn.Module, ["zero_grad"]),
        (torch.nn.utils.clip_grad, _CLIPPERS),
        (torch.amp.GradScaler, ["unscale_", "step", "update"]),
    ):
        for name in names:
            guard.mark(owner, name, begin)


def _hook_updates(recorder: Recorder, guard: Guard, optimizers: Any) -> None:
    """Wraps `step` itself: under torch.compile, step hooks are traced and never run."""

    def begin(track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        track = track or recorder.track()
        return _UPDATE if track.activity in _CAN_UPDATE and not track.steps.closure_calls else None

    def begin_closure(track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        if track is None or track.activity != Activity.UPDATE:
            return None
        track.steps.closure_calls += 1
        return Activity.OTHER

    def timed_closure(closure: Function) -> Function:
        hooked = guard.marking(closure, begin_closure)
        is_plain = type(closure) is FunctionType and not vars(closure)
        return hooked if is_plain else stand_in(closure, hooked)  # the optimizer may read its attributes

    def time_closure(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        if len(args) == 2 and callable(args[1]):
            return (args[0], timed_closure(args[1])), kwargs
        if kwargs and callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": timed_closure(kwargs["closure"])}
        return args, kwargs

    def timed(step: Function) -> Function:
        return guard.marking(step, begin, StepCounter.update_ended, time_closure)

    def hook_class(owner: type) -> None:
        step = vars(owner).get("step")
        if getattr(step, "hooked", False) and step not in ours:  # torch's mark on a class that it has instantiated
            guard.wrap(owner, "step", timed)
            ours.add(vars(owner)["step"])
            recorder.has_optimizer = True

    def hooking_each_class(original: Function) -> Function:
        hooked = guard.around(original, lambda args, _: type(args[0]), lambda owner, *_: hook_class(owner))
        return picklable_by_value(original, hooked, guard.is_tracing)

    ours: set[Function] = set()
    base = optimizers.Optimizer
    guard.wrap(base, "_patch_step_function", hooking_each_class)
    for owner in _subclasses(base):
        hook_class(owner)
    if not ours:
        return

    # A scheduler made before recording began calls the `step` that it found then, so listen through hooks as well.
    opened: dict[Track, tuple[int, int]] = {}  # the optimizer's id, and the activity to go back to

    def pre_hook(optimizer: Any, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
        if begin(track := recorder.track(), args, kwargs) is None:
            return None
        opened[track] = id(optimizer), track.enter(Activity.UPDATE)
        return time_closure(args, kwargs)

    def post_hook(optimizer: Any, _args: Arguments, _kwargs: Keywords) -> None:
        track = recorder.local.track
        if track is not None and track in opened and opened[track][0] == id(optimizer):
            track.switch(opened.pop(track)[1])
            track.steps.update_ended()

    for register, hook in (
        (optimizers.register_optimizer_step_pre_hook, pre_hook),
        (optimizers.register_optimizer_step_post_hook, post_hook),
    ):
        guard.on_removal(register(_unless_tracing(guard, hook)).remove)


def _unless_tracing(guard: Guard, hook: Function) -> Function:
    guarded, is_tracing = guard.guarded(hook), guard.is_tracing
    return lambda *args: None if is_tracing() else guarded(*args)


def _subclasses(base: type) -> Iterator[type]:
    subclass: type
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
