"""Keeps torch.compile from compiling our code, when that runs inside a compiled region."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from unstall.capture.hooking.guard import Function, Guard
from unstall.capture.hooking.imports import ImportWatcher

_PACKAGES = ("unstall.capture", "unstall.store", "unstall.masking")
# These call the job's code, which dynamo must still see. It is kept out of all that the others call, too.
_PASS_THROUGH = frozenset({"hooked", "with_arguments", "call_module", "call_root", "switch_evaluation"})
_MADE_WHEN_USED = (("torch._dynamo.eval_frame", "OptimizeContext"), ("torch._dynamo.output_graph", "OutputGraph"))


def hide_our_code(torch: Any) -> None:
    frames = torch._C._dynamo.eval_frame
    for code in _our_code():
        if hasattr(frames, "set_code_exec_strategy"):
            below = frames._FrameAction.DEFAULT if code.co_name in _PASS_THROUGH else frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(frames._FrameAction.SKIP, below))
        else:
            frames.skip_code(code)


def when_first_used(imports: ImportWatcher, guard: Guard, callback: Callable[[], None]) -> None:
    """Before dynamo traces anything. Optimizers import it, so its import alone says nothing.

    If it was imported before we came, or shows none of the signs that we know, it is taken to be in use.
    """
    waiting = [callback]

    def noticing(original: Function) -> Function:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            while waiting:
                waiting.pop()()
            return original(*args, **kwargs)

        return hooked

    @guard.guarded
    def hook_signs() -> bool:
        owners = [getattr(sys.modules.get(module), name, None) for module, name in _MADE_WHEN_USED]
        for owner in filter(None, owners):
            guard.wrap(owner, "__init__", noticing)
        return all(owners)

    def watch(_dynamo: object) -> None:
        if was_imported or not hook_signs():
            waiting.pop()()

    was_imported = "torch._dynamo" in sys.modules
    imports.when_imported("torch._dynamo", watch)  # also if the guard has failed, since its hooks stay


def is_backward_compiled() -> bool:
    """If so, a hook on an autograd node would be compiled with it."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def _our_code() -> Iterator[CodeType]:
    for name, module in sys.modules.copy().items():
        if name.startswith(_PACKAGES):
            members = [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
            members += [value for owner in members if isinstance(owner, type) for value in vars(owner).values()]
            for member in members:
                function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
                if isinstance(function, FunctionType):
                    yield from _with_nested(function.__code__)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
