"""Puts a hook in a function's place, so that pickle, inspect and torch's compilers take it for that function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]
Make = Callable[[Function], Function]  # takes the original, and returns its hook
Undo = Callable[[], None]

REDIRECT_NAME = "<hook>"  # of a frame that is ours, though it has the file of the function that is hooked
_ABSENT = object()
CAPTURE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# A function accepts only code with as many free variables as it has. The last line is there to name them.
_REDIRECT = """\
def enclosing({free}):
    def redirect(*args, _hook, **kwargs): return _hook(*args, **kwargs); ({free})
"""


def wrap(owner: Any, name: str, make: Make) -> Undo:
    original = getattr(owner, name)
    if isinstance(owner, ModuleType) and isinstance(original, FunctionType) and not name.startswith("_"):
        return _redirect(original, make)
    hooked = make(original)
    if hooked is original:
        return lambda: None
    _describe_as(hooked, original)
    undo = replace(owner, name, staticmethod(hooked) if isinstance(vars(owner).get(name), staticmethod) else hooked)
    if _look_up(hooked) is not hooked:  # an alias, an inherited method, or a function written in C
        is_class = isinstance(owner, type)
        hooked.__module__ = owner.__module__ if is_class else owner.__name__
        hooked.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
    return undo


def replace(owner: Any, name: str, replacement: object) -> Undo:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return  # someone has wrapped ours, which stays in place and does nothing
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return restore


def takes_exactly(function: Function, arguments: int) -> bool:
    """Python calls a hook much faster if it has no `*args`, but another torch may pass more than we know of."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    is_variadic = code is None or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code is not None and not is_variadic and code.co_argcount + code.co_kwonlyargcount == arguments


class StandIn(functools.partial):  # type: ignore[type-arg]
    """Calls a hook. It has the attributes of `original`, and a copy or a pickle of it is that of `original`."""

    __slots__ = ("original",)
    original: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.original,), 0)


def stand_in(original: Function, hooked: Function) -> Function:
    call = StandIn(hooked)
    call.original = original
    return call


def with_globals_of(original: Function, hooked: Any) -> Function:
    """For a hook that may be pickled by value. It must use no global name, and hold our objects only as stand-ins.

    cloudpickle stores the job's own classes that way, and dill torch's optimizers too, with all that their methods
    refer to. The result must load where unstall is not installed.
    """
    return FunctionType(hooked.__code__, getattr(original, "__globals__", {}), None, None, hooked.__closure__)


def picklable_by_value(original: Function, hook: Function, is_tracing: Callable[[], bool]) -> Function:
    """Makes any hook so, at the cost of one more call."""
    call = stand_in(original, hook)

    def hooked(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_tracing() else call(*args, **kwargs)

    return with_globals_of(original, hooked)


def _redirect(function: FunctionType, make: Make) -> Undo:
    """Changes the code of a public function, which stays the same object.

    The job may hold it under any name, from before we came, and pickle, TorchScript and dynamo know it by identity.
    """
    code, keywords, attributes = function.__code__, function.__kwdefaults__, vars(function).copy()
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    _describe_as(original, function)
    original.__kwdefaults__, original.__dict__ = keywords, attributes.copy()
    hook, redirect = make(original), _redirecting(code)
    _describe_as(function, original)
    # In this order, here and in `restore`, since another thread may call it in between.
    function.__kwdefaults__ = {**(keywords or {}), "_hook": hook}
    function.__code__ = redirect
    undo = hide_from_warnings(sys.modules.get(function.__globals__.get("__name__", "")))

    def restore() -> None:
        undo()
        if function.__code__ is redirect:
            function.__code__ = code
            function.__kwdefaults__, function.__dict__ = keywords, attributes

    return restore


def hide_from_warnings(module: ModuleType | None) -> Undo:
    """So that this module's warnings name the same line as without our hooks, and the job's filters still match."""
    if getattr(module, "warnings", None) is not warnings:
        return lambda: None
    return replace(module, "warnings", _Warnings("warnings"))


class _Warnings(ModuleType):
    """`warnings`, as the module of a hooked function sees it: a `stacklevel` does not count our frames."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    @staticmethod
    def warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        frame, level = sys._getframe(1), 2
        while stacklevel > 1 and frame.f_back is not None:
            frame, level = frame.f_back, level + 1
            if frame.f_code.co_name != REDIRECT_NAME and not frame.f_code.co_filename.startswith(CAPTURE_FOLDER):
                stacklevel -= 1
        warnings.warn(message, category, level, *args, **kwargs)


def _redirecting(code: CodeType) -> CodeType:
    """It has the file of `code`, by which dynamo decides what to trace."""
    made = compile(_REDIRECT.format(free=", ".join(code.co_freevars)), code.co_filename, "exec", dont_inherit=True)
    while made.co_name != "redirect":
        made = next(constant for constant in made.co_consts if isinstance(constant, CodeType))
    return made.replace(co_name=REDIRECT_NAME, co_firstlineno=code.co_firstlineno)


def _describe_as(hooked: Any, original: Function) -> None:
    functools.update_wrapper(hooked, original)
    if not hasattr(original, "__wrapped__"):  # `getfullargspec` does not follow that attribute
        with contextlib.suppress(TypeError, ValueError):  # many functions written in C have no signature
            hooked.__signature__ = inspect.signature(original)


def _look_up(function: Function) -> object:
    """As pickle does."""
    found: object = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found
