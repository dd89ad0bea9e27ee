"""Hooks on Tensor's own methods, which subclasses, pickle and torch.compile must never see."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from unstall.capture.hooking import patching
from unstall.capture.hooking.guard import Function, Guard
from unstall.capture.recorder import Recorder


class TensorMethod:
    """Stands in for a method of Tensor, but only when it is looked up on a plain tensor.

    `Tensor.to` stays torch's own object, which `__torch_function__` handlers and torch.compile know it by.
    """

    def __init__(self, original: Any, hooked: Function, plain: tuple[type, ...], only_on_a_device: bool) -> None:
        self.original, self._hooked, self._plain, self._only_on_a_device = original, hooked, plain, only_on_a_device

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return self.original
        bound = self.original.__get__(tensor, owner)
        if type(tensor) not in self._plain or (self._only_on_a_device and tensor.is_cpu):
            return bound
        call = patching.StandIn(self._hooked, tensor)
        call.original = bound
        return call


def hook_tensor_methods(recorder: Recorder, guard: Guard, tensor: type, methods: Mapping[str, TensorMethod]) -> None:
    """Dynamo reads Tensor's `__dict__` itself, so the hooks come off while it compiles, even if the guard is off."""
    undos: list[patching.Undo] = []

    def put_on() -> None:
        for name, method in methods.items():
            if getattr(tensor, name) is method.original:  # if not, the job has put its own there
                undos.append(patching.replace(tensor, name, method))

    def take_off() -> None:
        while undos:
            undos.pop()()

    def without_hooks(compile_frame: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            were_on = bool(undos)
            take_off()
            try:
                return compile_frame(*args, **kwargs)
            finally:
                if were_on and guard.on:
                    put_on()

        return hooked

    def hide_from(_dynamo: object) -> None:
        frames = sys.modules["torch._dynamo.convert_frame"]
        for name in ("_compile", "_fullgraph_capture_frame"):  # later releases export through the second
            if hasattr(frames, name):
                guard.wrap(frames, name, without_hooks)
        copied = getattr(sys.modules["torch._dynamo.variables.tensor"], "all_tensor_attrs", {})  # as it was imported
        copied.update({name: value.original for name, value in copied.items() if isinstance(value, TensorMethod)})

    put_on()
    guard.on_removal(take_off)
    recorder.when_imported("torch._dynamo", guard, hide_from)
