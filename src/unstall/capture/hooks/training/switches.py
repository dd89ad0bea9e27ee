"""Applies those of `--set` that are not a loader's, and notes the lines that each acted under."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.recorder import Recorder
from unstall.capture.state.session import Session
from unstall.capture.state.stacks import Lines, is_users, lines_of
from unstall.settings import parse_settings
from unstall.timeline.facts import Switched

_FUSIBLE = ("Adam", "AdamW", "SGD")
_MOST_SITES = 64


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    settings = [each for each in parse_settings(recorder.options.settings) if not each.is_for_loaders]
    if settings:
        switches = _Switches(recorder, guard, torch)
        for setting in settings:
            getattr(switches, setting.name)(setting.value)
        recorder.on_checked_step.append(guard.guarded(switches.step_begins))


class _Switches:
    """Each setting is the method of its name."""

    def __init__(self, recorder: Recorder, guard: Guard, torch: Any) -> None:
        self._recorder, self._guard, self._torch = recorder, guard, torch
        self._at_first_step: list[Callable[[], object]] = []
        self._sites: dict[tuple[str, Lines], Session | None] = {}  # and the session that has its note

    def step_begins(self, *_: object) -> None:
        while self._at_first_step:
            self._at_first_step.pop()()
        session = self._recorder.session
        for site, noted_in in list(self._sites.items()):
            if noted_in is not session:  # a forked child notes them again
                self._sites[site] = session
                session.writer.note(_described(*site))

    def _took_effect(self, name: str, lines: Lines | None = None) -> None:
        if len(self._sites) < _MOST_SITES:
            self._sites.setdefault((name, lines_of(sys._getframe()) if lines is None else lines), None)

    def _once(self, name: str, act: Callable[[], object]) -> None:
        """At the first step, when the job has built what it keeps and has made its own choices."""
        self._at_first_step += [lambda: self._took_effect(name), act]

    def _rewrite(self, owner: Any, name: str, arguments: Callable[..., tuple[Arguments, Keywords]]) -> None:
        self._guard.hook(owner, name, lambda *_: True, rewrite=arguments)

    def threads(self, count: int) -> None:
        def pinned(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
            lines = lines_of(sys._getframe())
            if lines and lines[0][2] == "_worker_loop":  # a loader's worker keeps its one thread
                return args, kwargs
            self._took_effect("threads", lines)
            return (count,), {}

        self._torch.set_num_threads(count)
        self._took_effect("threads", ())
        self._rewrite(self._torch, "set_num_threads", pinned)

    def gc_freeze(self, _on: bool) -> None:
        self._once("gc_freeze", gc.freeze)

    def tf32(self, _on: bool) -> None:
        self._once("tf32", lambda: self._torch.set_float32_matmul_precision("high"))

    def detect_anomaly(self, _off: bool) -> None:
        def off(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
            if args and args[0]:
                self._took_effect("detect_anomaly")
                return (False, *args[1:]), kwargs
            return args, kwargs

        self._rewrite(self._torch, "set_anomaly_enabled", off)

    def fused(self, _on: bool) -> None:
        kinds = [getattr(self._torch.optim, name) for name in _FUSIBLE]  # a subclass may have a step of its own

        def fusing(args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
            optimizer, given = args[0], args[1] if len(args) > 1 else kwargs.get("params")
            if type(optimizer) not in kinds or kwargs.get("fused") or kwargs.get("differentiable"):
                return args, kwargs
            if given is None or isinstance(given, self._torch.Tensor | set | dict):  # for torch to refuse
                return args, kwargs
            groups = _with_lists(given, self._torch.Tensor)
            kwargs = {name: value for name, value in kwargs.items() if name != "params"}
            if all(map(self._can_fuse, groups)):
                self._took_effect("fused")
                kwargs |= {"fused": True, "foreach": None}
            return (optimizer, groups, *args[2:]), kwargs

        for kind in kinds:
            self._rewrite(kind, "__init__", fusing)

    def _can_fuse(self, item: Any) -> bool:
        """`item` is a parameter, a name with its parameter, a list of those, or a group."""
        if isinstance(item, dict):
            return self._can_fuse(item.get("params"))
        if isinstance(item, list | tuple):
            return all(isinstance(each, str) or self._can_fuse(each) for each in item)
        devices = self._torch.utils._foreach_utils._get_fused_kernels_supported_devices()
        return isinstance(item, self._torch.Tensor) and item.is_floating_point() and item.device.type in devices

    def non_blocking(self, _on: bool) -> None:
        """A pinned buffer that the job fills again could change while it is copied, so such copies stay blocking."""
        from torch.multiprocessing.reductions import StorageWeakRef

        first_pinned: dict[Lines, Any] = {}

        def before(args: Arguments, kwargs: Keywords) -> Lines | None:
            source = args[0]
            if not source.is_cpu or "non_blocking" in kwargs or any(isinstance(each, bool) for each in args):
                return None
            lines = lines_of(sys._getframe())
            if source.layout == self._torch.strided and source.is_pinned():
                if lines not in first_pinned and len(first_pinned) < _MOST_SITES:
                    first_pinned[lines] = StorageWeakRef(source.untyped_storage())
                return lines if lines in first_pinned and first_pinned[lines].expired() else None
            return lines

        def after(lines: Lines, copy: Any, error: BaseException | None) -> None:
            if error is None and not copy.is_cpu and self._recorder.open_session is not None:
                self._took_effect("non_blocking", lines)

        self._recorder.around_copies = lambda call: self._guard.around(
            call, before, after, lambda args, kwargs: (args, {**kwargs, "non_blocking": True})
        )

    def compile(self, _on: bool) -> None:
        def compiled(call: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
            if model._compiled_call_impl is None and not hasattr(model, "_orig_mod"):
                self._took_effect("compile")
                model.compile()
            return call(model, *args, **kwargs)

        self._around_models(compiled)

    def autocast(self, _on: bool) -> None:
        """In bfloat16, which needs no loss scaler. The outputs go back to float32, for a loss that follows."""
        torch = self._torch

        def widened(output: Any) -> Any:
            return output.float() if output.dtype == torch.bfloat16 else output

        def in_autocast(call: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
            weight = next(model.parameters())
            if weight.dtype != torch.float32 or torch.is_autocast_enabled(weight.device.type):
                return call(model, *args, **kwargs)
            self._took_effect("autocast")
            with torch.autocast(weight.device.type, torch.bfloat16):
                outputs = call(model, *args, **kwargs)
            return torch.utils._pytree.tree_map_only(torch.Tensor, widened, outputs)

        self._around_models(in_autocast)

    def _around_models(self, changed: Function) -> None:
        """For modules with parameters that are called from outside any other."""
        inside = threading.local()

        def wrap(call: Function) -> Function:
            def hooked(module: Any, *args: Any, **kwargs: Any) -> Any:
                is_outermost = self._guard.on and not getattr(inside, "model", False)
                if not is_outermost or next(module.parameters(), None) is None:
                    return call(module, *args, **kwargs)
                inside.model = True
                try:
                    return changed(call, module, *args, **kwargs)
                finally:
                    inside.model = False

            return hooked

        self._recorder.wrap_modules(wrap)


def _with_lists(params: Any, tensor: type) -> list[Any]:
    """An optimizer's parameters may come from generators, which can be read only once."""
    groups = list(params)
    for group in groups:
        if isinstance(group, dict) and not isinstance(group.get("params", []), tensor | set | list):
            group["params"] = list(group["params"])
    return groups


def _described(name: str, lines: Lines) -> Switched:
    users = [line for line in lines if is_users(line[0])]
    inside = lines[: lines.index(users[0])] if users else lines
    packages = (_package_of(file) for file, _, _ in inside)
    library = next((each for each in packages if each not in ("", "torch")), "")
    return Switched(name, [file for file, _, _ in users], [line for _, line, _ in users], library)


def _package_of(file: str) -> str:
    parts = PurePath(file).parts
    return next((parts[at + 1] for at, part in enumerate(parts[:-1]) if part.endswith("-packages")), "")
