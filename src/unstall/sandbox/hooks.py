"""Replaces functions for the life of a process. Each `around` gets the original, and then the call's arguments."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, MethodType
from typing import Any

from ..capture.hooking.imports import ImportWatcher

Around = Callable[..., Any]

_CAN_BE_SUBCLASSED = 1 << 10
_imports = ImportWatcher()


class Builtin:
    """Stands in for a built-in function. Like one, it is not bound when a class holds it, and is pickled by name."""

    def __init__(self, original: Callable[..., Any], around: Around) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(vars(self)["__name__"])


def hook_on_import(hooks: Mapping[str, Around]) -> None:
    """Each key is `module:name` or `module:Class.name`. A name that this version of the library lacks is skipped."""
    for key, around in hooks.items():
        module, _, name = key.partition(":")
        _imports.when_imported(module, functools.partial(_hook, name, around))


def _hook(dotted: str, around: Around, module: Any) -> None:
    owner, (*path, name) = module, dotted.split(".")
    for step in path:
        owner = getattr(owner, step, None)
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if isinstance(original, type):
        setattr(owner, name, _stand_in(original, wrapper))
        return
    is_static = isinstance(owner, type) and (
        isinstance(original, BuiltinFunctionType | MethodType) or isinstance(vars(owner).get(name), staticmethod)
    )
    with contextlib.suppress(TypeError):  # Some native classes cannot be changed.
        setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
        # Pickle finds a function through the module that defined it.
        home = sys.modules.get(getattr(original, "__module__", None) or "")
        if not path and getattr(home, name, None) is original:
            setattr(home, name, wrapper)


def _stand_in(original: type, make: Callable[..., Any]) -> type:
    """For a native class, whose constructor cannot be hooked. It still serves in `isinstance` and in annotations."""

    class StandIn(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    bases = (original,) if original.__flags__ & _CAN_BE_SUBCLASSED else ()
    stand_in = StandIn(original.__name__, bases, {"__module__": original.__module__})
    return stand_in


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], at: int, name: str, default: Any = None) -> Any:
    return args[at] if at < len(args) else kwargs.get(name, default)


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], at: int, name: str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((*args[:at], value, *args[at + 1 :]), kwargs) if at < len(args) else (args, {**kwargs, name: value})
