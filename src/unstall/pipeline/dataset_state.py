"""Everything that a dataset's samples may depend on and that can be seen from outside: arguments, code and files."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import hashlib
import io
import itertools
import logging
import marshal
import os
import pickle
import random
import warnings
from collections.abc import Callable, Container, Iterable
from multiprocessing.sharedctypes import SynchronizedBase
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall.pipeline import code_facts

_SCALARS = (type(None), bool, int, float, complex, bytes, np.generic, range)
_COMPARED_BY_VALUE = frozenset({type(None), bool, int, str})
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_IGNORED = (random.Random, torch.Generator, logging.Logger, io.IOBase)
_TORCH_OBJECTS = (torch.nn.Module, torch.utils.data.Dataset)
_MAX_DEPTH = 60
# Watches are read with every sample, so they are few, and look at only this many items of a container.
_SHORT = 32
_MAX_WATCHES = 1024


class _Watch(NamedTuple):
    variable: str
    read: Callable[[], object]
    was: object


class DatasetState:
    """Walks the dataset's attributes, and the user's code with the variables that it reads.

    With `watch_only`, long containers are skipped, and only `changes` and `generator_states` are of use.
    """

    def __init__(self, dataset: Any, watch_only: bool = False) -> None:
        self.arguments, self.code = hashlib.sha256(), hashlib.sha256()
        self.texts: set[str] = set()
        """Any of them may be a path."""
        self.names_read: set[str] = set()
        self._watch_only = watch_only
        self._seen: dict[int, tuple[int, Any]] = {}
        self._written: dict[type, frozenset[str]] = {}
        self._watches: list[_Watch] = []
        self._watched_values: list[Any] = []  # Kept alive, so that no other object gets their ids.
        self._generators: list[Any] = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._walk(dataset, 0, "")
        self._seen.clear()
        self.forget({watch.variable for watch in self._watches} - self.names_read - {""})

    def changes(self) -> list[str]:
        """The variables that differ from when the dataset was walked."""
        return [variable for variable, read, was in self._watches if read() != was]

    def forget(self, variables: Container[str]) -> None:
        self._watches = [watch for watch in self._watches if watch.variable not in variables]

    def generator_states(self) -> list[bytes]:
        """Of the dataset's own numpy generators, whose draws cannot be hooked."""
        return [_generator_state(generator) for generator in self._generators]

    def _add(self, *parts: object) -> None:
        self.arguments.update(repr(parts).encode("utf-8", "backslashreplace"))

    def _watch(self, variable: str | None, read: Callable[[], object]) -> None:
        if variable is not None and len(self._watches) < _MAX_WATCHES:
            self._watches.append(_Watch(variable, read, read()))

    def _walk(self, value: Any, depth: int, variable: str | None) -> None:
        """`variable` holds the value, or is None inside what is too long to watch."""
        if isinstance(value, str | PurePath):
            self._add(str(value))
            self.texts.add(str(value))
        elif isinstance(value, _SCALARS):
            self._add(value)
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(value, tuple):
            self._walk_items(value, depth + 1, variable)
        elif id(value) in self._seen:
            self._add(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add(type(value).__qualname__)
            self._walk_object(value, depth + 1, variable)

    def _walk_object(self, value: Any, depth: int, variable: str | None) -> None:
        if isinstance(value, _IGNORED):
            if isinstance(value, io.IOBase) and "r" in str(getattr(value, "mode", "")):
                self._walk(str(getattr(value, "name", "")), depth, None)
        elif isinstance(value, _NUMPY_GENERATORS):
            if value is not np.random.mtrand._rand:
                self._generators.append(value)
        elif isinstance(value, torch.Tensor):
            self._walk_tensor(value, variable)
        elif isinstance(value, np.ndarray):
            self._walk_array(value, depth, variable)
        elif isinstance(value, SynchronizedBase | ctypes._SimpleCData | ctypes.Array):
            shared = memoryview(value.get_obj() if isinstance(value, SynchronizedBase) else value).cast("B")
            self._walk_array(np.asarray(shared), depth, variable)
        elif isinstance(value, list | dict | set | frozenset | collections.deque):
            self._walk_container(value, depth, variable)
        elif isinstance(value, FunctionType):
            self._walk_function(value, depth)
        elif isinstance(value, MethodType):
            self._walk((value.__func__, value.__self__), depth, variable)
        elif isinstance(value, BuiltinFunctionType | ModuleType):
            self._add(value.__name__, code_facts.library_release(getattr(value, "__module__", None) or value.__name__))
        elif isinstance(value, type):
            self._add(value.__qualname__)
            self._walk_class(value, depth, constructed=True)
        else:
            self._walk_instance(value, depth, variable)

    def _walk_container(self, value: Any, depth: int, variable: str | None) -> None:
        if isinstance(value, list):  # A shuffle moves nearly every item, so a few will show it.
            step = _step(len(value))
            self._watch(variable, lambda: (len(value), *map(id, value[::step])))
            self._watched_values.append(variable and value[::step])
        elif isinstance(value, dict) and len(value) <= _SHORT:
            self._watch(variable, lambda: (*map(_token, value.values()),))
            self._watched_values.append(variable and list(value.values()))
        else:
            self._watch(variable, value.__len__)
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        self._walk_items(list(value.items() if isinstance(value, dict) else value), depth, variable)

    def _walk_items(self, items: Any, depth: int, variable: str | None) -> None:
        self._add(len(items))
        if len(items) > _SHORT:
            variable = None
            if self._watch_only:
                return
            if (texts := _texts_if_plain(items)) is not None:  # A million rows must not take a minute.
                self.arguments.update(marshal.dumps(list(items), 2))
                self.texts.update(texts)
                return
        for item in items:
            self._walk(item, depth, variable)

    def _walk_tensor(self, tensor: torch.Tensor, variable: str | None) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
            return
        self._add(tensor.dtype, tensor.shape)
        if tensor.device.type == "cpu" and tensor.numel() <= _SHORT:  # It may be an epoch in shared memory.
            self._watch(variable, lambda: repr(tensor.tolist()))
        elif not tensor.is_inference():
            self._watch(variable, lambda: tensor._version)
        if not self._watch_only:
            for part in tensor.detach().reshape(-1).split(1 << 24):
                plain = torch.empty(len(part), dtype=part.dtype, device="cpu").copy_(part)
                self.arguments.update(plain.view(torch.uint8).numpy().data)

    def _walk_array(self, array: Any, depth: int, variable: str | None) -> None:
        self._add(array.dtype, array.shape)
        if isinstance(array, np.memmap) and array.filename is not None and array.size > _SHORT:
            start = np.frombuffer(array._mmap, np.uint8).ctypes.data  # type: ignore[attr-defined]
            self._walk((str(array.filename), array.offset, array.ctypes.data - start, array.strides), depth, None)
            return
        plain, step = np.asarray(array), _step(array.size)
        self._watch(variable, lambda: plain.flat[::step].tobytes())
        if self._watch_only:
            return
        if plain.dtype.kind in "OUST" or plain.dtype.hasobject:
            items = [os.fsdecode(item) if isinstance(item, bytes) else item for item in plain.ravel().tolist()]
            self._walk_items(items, depth, None)
        else:
            self.arguments.update(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)

    def _walk_instance(self, value: Any, depth: int, variable: str | None) -> None:
        kind = type(value)
        if kind not in self._written:
            usage = code_facts.usage_of_class(kind)
            self._written[kind] = usage.written
            self.names_read |= usage.read
            self._walk_class(kind, depth, constructed=False)
        attributes = getattr(value, "__dict__", None)
        is_open = code_facts.library_release(kind.__module__) is None or isinstance(value, _TORCH_OBJECTS)
        if isinstance(attributes, dict) and (is_open or not _pickles_itself(kind)):
            names = [name for name in attributes.keys() - self._written[kind] if not name.endswith("_hooks")]
            self._walk_variables(attributes, names, depth, variable is not None)
            if not any(vars(base).get("__slots__") for base in kind.__mro__):
                return
        if self._watch_only:
            return
        try:  # A table that is mapped from a file pickles as its path, and one in memory as its content.
            reduced = value.__reduce_ex__(4)
            self._walk(reduced if isinstance(reduced, str) else reduced[1:3], depth, None)
        except Exception:  # noqa: BLE001 - a class may refuse in any way
            with contextlib.suppress(Exception):  # An open HDF5 or LMDB file.
                path = getattr(getattr(value, "file", value), "filename", None) or value.path()
                self._walk((path, getattr(value, "name", None)), depth, None)

    def _walk_class(self, kind: type, depth: int, constructed: bool) -> None:
        """`__init__` counts only if samples may call it. Otherwise all that it did shows in the attributes."""
        written = code_facts.usage_of_class(kind).written
        for base in kind.__mro__:
            if (release := code_facts.library_release(base.__module__)) is not None:
                self.code.update(release.encode())
                continue
            members, variables = dict(vars(base)), []
            for name in sorted(members):
                if constructed or name != "__init__":
                    for function in code_facts.functions_in(members[name]):
                        self._walk(function, depth, "")
                if not (name.startswith(("__", "_abc_")) or hasattr(members[name], "__get__") or name in written):
                    variables.append(name)
            self._walk_variables(vars(base), variables, depth, True)

    def _walk_function(self, function: FunctionType, depth: int) -> None:
        usage = code_facts.usage_of(function.__code__)
        names = usage.read - usage.written
        self._add(function.__qualname__)
        self._walk((function.__defaults__, function.__kwdefaults__), depth, None)
        cells = _Cells(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._walk_variables(cells, [name for name in cells if name in names and name != "__class__"], depth, True)
        if (release := code_facts.library_release(function.__globals__.get("__name__", ""))) is not None:
            self.code.update(release.encode())
            return
        self.names_read |= usage.read
        self._walk_instructions(code_facts.instructions(function.__code__))
        namespaces = [function.__globals__]
        for namespace in namespaces:  # With the user's modules that it names, as in `config.SCALE`.
            found = sorted(names & namespace.keys() & (usage.globals if namespace is namespaces[0] else names))
            self._walk_variables(namespace, found, depth, True)
            for module in (namespace[name] for name in found if isinstance(namespace[name], ModuleType)):
                is_new = all(vars(module) is not known for known in namespaces)
                if is_new and code_facts.library_release(module.__name__) is None:
                    namespaces.append(vars(module))
        if usage.read & {"environ", "getenv"}:
            self._walk_variables(os.environ, names & os.environ.keys(), depth, True)

    def _walk_instructions(self, parts: Any) -> None:
        for part in parts:
            if isinstance(part, list | tuple):
                self._walk_instructions(part)
                continue
            self.code.update(ascii(sorted(part, key=repr) if isinstance(part, frozenset) else part).encode())
            if isinstance(part, str) and os.sep in part and part.strip(os.sep):  # As in f"images/{name}.jpg".
                self.texts |= {part, os.path.dirname(part)}

    def _walk_variables(self, space: Any, names: Iterable[str], depth: int, watched: bool) -> None:
        for name in sorted(names):
            value = space.get(name)
            if watched and not isinstance(value, ModuleType | type):
                self._watch(name, lambda name=name: _token(space.get(name)))  # type: ignore[misc]
                self._watched_values.append(value)
            self._add(name)
            self._walk(value, depth, name if watched else None)


class _Cells(dict[str, Any]):
    """A closure's variables."""

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name].cell_contents
        except ValueError:
            return default


def _token(value: object) -> object:
    kind = type(value)
    return value if kind in _COMPARED_BY_VALUE else repr(value) if kind is float else id(value)


def _step(length: int) -> int:
    return 1 if length <= _SHORT else length // 8


def _texts_if_plain(items: Iterable[Any]) -> list[str] | None:
    """The texts in nested lists, tuples and dicts, or None if those hold more than texts and numbers."""
    texts, level = [], list(items)
    for _ in range(8):
        kinds = {*map(type, level)}
        if not kinds <= {type(None), bool, int, float, bytes, str, list, tuple, dict}:
            return None
        if str in kinds:
            texts += [item for item in level if type(item) is str]
        if not kinds & {list, tuple, dict}:
            return texts
        nested = (item.values() if type(item) is dict else item for item in level if type(item) in (list, tuple, dict))
        level = list(itertools.chain.from_iterable(nested))
    return None


def _pickles_itself(kind: type) -> bool:
    return any(
        name in vars(base) for base in kind.__mro__[:-1] for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    )


def _generator_state(generator: Any) -> bytes:
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)
    spawned = getattr(getattr(bits, "_seed_seq", None), "n_children_spawned", 0)
    state = generator.get_state(legacy=False) if isinstance(generator, np.random.RandomState) else bits.state
    return pickle.dumps((state, spawned))
