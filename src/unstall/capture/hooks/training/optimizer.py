"""Optimizer updates, and the work on gradients that goes with them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.hooking.patching import picklable_by_value, stand_in
from unstall.capture.recorder import Recorder
from unstall.capture.shortcuts import with_shortcut
from unstall.capture.state.steps import StepCounter
from unstall.capture.state.track import TOP_LEVEL, Track
from unstall.timeline.codes import Activity

_CLIPPERS = ["clip_grad_norm_", "clip_grad_value_"]
_CAN_UPDATE = TOP_LEVEL | {Activity.GRADIENTS}  # a scaler calls the optimizer


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    _hook_updates(recorder, guard, sys.modules["torch.optim.optimizer"])

    def begin(track: Track | None, _args: Arguments, _kwargs: Keywords) -> int | None:
        return Activity.GRADIENTS if track is not None and track.activity in TOP_LEVEL else None

    def hooking(original: Function) -> Function:
        return with_shortcut(recorder, guard, original, guard.marking(original, begin), Activity.GRADIENTS)

    for owner, names in (
        (torch.optim.Optimizer, ["zero_grad"]),
        (torch.nn.Module, ["zero_grad"]),
        (torch.nn.utils.clip_grad, _CLIPPERS),
        (torch.amp.GradScaler, ["unscale_", "step", "update"]),
    ):
        for name in names:
            guard.wrap(owner, name, hooking)


def _hook_updates(recorder: Recorder, guard: Guard, optimizers: Any) -> None:
    """Wraps `step` itself: under torch.compile, step hooks are traced and never run."""
    updating: dict[Track, int] = {}  # the id of the outermost optimizer

    def has_no_closure(_track: Track, args: Arguments, kwargs: Keywords) -> bool:
        return not (kwargs or updating or len(args) > 1)

    def before(args: Arguments, _: Keywords) -> tuple[Track, int] | None:
        track = recorder.local.track or recorder.track()
        if track.activity not in _CAN_UPDATE or track in updating:
            return None
        updating[track] = id(args[0])
        return track, track.enter(Activity.UPDATE)

    def after(token: tuple[Track, int], _result: object = None, _error: object = None) -> None:
        track, outer = token
        del updating[track]
        track.switch(outer)
        track.steps.closure_calls = 0
        track.steps.update_ended()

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
        full = guard.around(step, before, after, time_closure)
        return with_shortcut(recorder, guard, step, full, Activity.UPDATE, has_no_closure, StepCounter.update_ended)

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
    opened: dict[Track, tuple[Track, int]] = {}

    def pre_hook(optimizer: Any, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords] | None:
        if (token := before((optimizer,), kwargs)) is None:
            return None
        opened[token[0]] = token
        return time_closure(args, kwargs)

    def post_hook(optimizer: Any, _args: Arguments, _kwargs: Keywords) -> None:
        track = recorder.local.track
        if track is not None and track in opened and updating[track] == id(optimizer):
            after(opened.pop(track))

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
