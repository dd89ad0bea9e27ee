"""Finds the composed pipelines that a loader can reach, and puts a timer around each of their transforms."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch

from unstall.analysis.loaders.transforms import transform_tag
from unstall.capture import switch

_MOST_OBJECTS = 5000
_MOST_ITEMS = 64  # a longer list is data
_PIPELINE_WORDS = ("transform", "augment", "pipeline")
_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")


class Timed:
    """Stands in for a transform, since libraries look at the class and attributes of what they compose."""

    def __init__(self, transform: Callable[..., Any], label: str) -> None:
        vars(self).update(_transform=transform, _label=label)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        started = perf_counter()
        result = self._transform(*args, **kwargs)
        if switch.manual is not None:
            switch.manual.tag((), {self._label: perf_counter() - started})
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._transform, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._transform)

    def __repr__(self) -> str:
        return repr(self._transform)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return Timed, (self._transform, self._label)


def time_transforms_of(root: object) -> None:
    waiting: collections.deque[tuple[str, Any]] = collections.deque([("transforms", root)])
    seen = {id(root): root}
    while waiting:
        name, value = waiting.popleft()
        if _time_members(value, name, name, ()):
            continue
        for part in _parts(name, value):
            if id(part[1]) not in seen and len(seen) < _MOST_OBJECTS and type(part[1]) not in (str, int, float):
                seen[id(part[1])] = part[1]
                waiting.append(part)


def _time_members(value: Any, name: str, pipeline: str, place: tuple[int, ...]) -> bool:
    """Returns whether `value`, which goes by `name`, is a pipeline."""
    members = _members(value, name)
    for at, member in enumerate(members or ()):
        if type(member) is Timed or type(_attributes(member).get("forward")) is Timed:
            continue
        label = transform_tag(pipeline, (*place, at + 1), _name_of(member))
        _time_members(member, "", pipeline, (*place, at + 1))
        if type(members) is list:
            members[at] = Timed(member, label)
        elif not isinstance(member, torch.jit.ScriptModule):  # A module's children must stay modules.
            vars(member)["forward"] = Timed(member.forward, label)
    return members is not None


def _members(value: Any, name: str) -> Any:
    if isinstance(value, torch.nn.Sequential):
        return value
    attributes = _attributes(value)
    if type(attributes.get("transforms")) is tuple and callable(value):
        attributes["transforms"] = list(attributes["transforms"])
    if type(value) is not list or not any(word in name.lower() for word in _PIPELINE_WORDS):
        value = (attributes | attributes.get("_modules", {})).get("transforms") if callable(value) else None
    is_sequence = type(value) is list or isinstance(value, torch.nn.ModuleList)
    is_pipeline = is_sequence and len(value) <= _MOST_ITEMS and not any(isinstance(each, type) for each in value)
    return value if is_pipeline and all(map(callable, value)) else None


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Read from instance dictionaries and code objects, so that none of the user's code runs.

    Dictionaries are copied, since the loader's threads may change them meanwhile.
    """
    if type(value) in (list, tuple, dict):
        if len(value) <= _MOST_ITEMS:
            pairs = value.copy().items() if type(value) is dict else enumerate(value)
            yield from ((key if type(key) is str else name, item) for key, item in pairs)
    elif isinstance(value, types.FunctionType):
        yield from _globals_used(value.__code__, value.__globals__)
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                yield variable, cell.cell_contents
    elif isinstance(value, types.GeneratorType):
        if (frame := value.gi_frame) is not None:
            yield from dict(frame.f_locals).items()
            yield from _globals_used(value.gi_code, frame.f_globals)
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (name, value.args), (name, value.keywords))
    elif attributes := _attributes(value):
        yield from attributes.copy().items()
        yield from ((name, getattr(type(value), method, None)) for method in _METHODS)


def _globals_used(code: types.CodeType, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if "-packages" not in code.co_filename:
        yield from ((name, names[name]) for name in code.co_names if name in names)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                yield from _globals_used(inner, names)


def _attributes(value: Any) -> dict[str, Any]:
    has_dict = type(value).__dictoffset__ and not isinstance(value, type | types.ModuleType)
    return vars(value) if has_dict else {}


def _name_of(transform: Any) -> str:
    function = transform.func if isinstance(transform, functools.partial) else transform
    is_function = isinstance(function, types.FunctionType | types.MethodType | types.BuiltinFunctionType)
    return str(function.__name__ if is_function else type(function).__name__)
