"""The objects and functions that fetching a batch can reach, found by the names that their code uses."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from unstall.capture.hooking.inspection import instance_dict
from unstall.capture.state.stacks import is_users

FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
CONTAINERS = (list, tuple, dict, deque, set, frozenset)
MOST_ITEMS = 32
_ITEMS_OF_A_LONG_ONE = 4
_MOST_VALUES = 3000
# Their code is not read: it only passes samples through what it holds.
_STOCK = frozenset({"torch", "torchvision", "torchaudio"})
# These also look after their own generators and positions in workers.
_WORKER_AWARE = frozenset({"datasets", "webdataset", "streaming", "litdata", "torchdata", "unstall"})
_OPAQUE = frozenset({"numpy", "pandas", "pyarrow", "PIL", "h5py", "tokenizers", "fsspec", "logging", "multiprocessing"})
_OPAQUE_CLASSES = frozenset({"Tensor", "PreTrainedTokenizerBase", "Optimizer", "tqdm"})
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")


class Held(NamedTuple):
    owner: str  # the class that holds it, or "" for a variable
    name: str  # the attribute or variable; the items of a container have the container's
    value: Any
    path: tuple[Any, ...]
    is_librarys: bool = False  # the private state of a library that knows about workers

    @property
    def label(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name


class Reach:
    """It holds the job's objects, so it must not be kept."""

    def __init__(self, roots: dict[str, Any], entries: Iterable[str] = FETCHING) -> None:
        self.values: list[Held] = []
        self.functions: list[Held] = []  # `owner` is set for a method of an object that is held
        self.names = set(entries)
        self._unnamed: dict[str, list[Held]] = defaultdict(list)
        self._queue = deque(Held("", name, value, (name,)) for name, value in roots.items())
        self._seen: dict[int, Any] = {}
        self._not_called: set[int] = set()
        while self._queue and len(self.values) < _MOST_VALUES:
            self._visit(self._queue.popleft())

    def other_methods(self) -> Iterator[Held]:
        """Those of the objects that are held, which fetching does not call."""
        unnamed = itertools.chain.from_iterable(self._unnamed.values())
        return (held for held in unnamed if held.owner and type(held.value) is FunctionType)

    def _visit(self, held: Held) -> None:
        self.values.append(held)
        value, kind = held.value, type(held.value)
        if kind in SCALARS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is FunctionType:
            self._function(held)
        elif kind is BuiltinMethodType:
            self._inside(held, [value.__self__])
        elif kind is MethodType:
            self._method(held)
        elif issubclass(kind, functools.partial):
            self._inside(held, [value.func, value.args, value.keywords])
        elif issubclass(kind, ModuleType):
            if is_users(vars(value).get("__file__") or "<built in>"):
                self._once_named(Held("", name, each, (*held.path, name)) for name, each in vars(value).copy().items())
        elif issubclass(kind, type):
            self._members(held, value, "")
        else:
            if issubclass(kind, CONTAINERS):
                items = items_of(value)
                self._inside(held, itertools.islice(items, _ITEMS_OF_A_LONG_ONE if len(items) > MOST_ITEMS else None))
            if kind not in CONTAINERS:
                self._object(held)

    def _inside(self, held: Held, values: Iterable[Any]) -> None:
        self._queue += (held._replace(value=each, path=(*held.path, at)) for at, each in enumerate(list(values)))

    def _once_named(self, candidates: Iterable[Held]) -> None:
        for held in candidates:
            (self._queue if held.name in self.names else self._unnamed[held.name]).append(held)

    def _method(self, held: Held) -> None:
        instance, function = held.value.__self__, held.value.__func__
        if type(function) is FunctionType and "Module" in class_names(type(instance)):
            self._not_called.add(id(instance))  # as when a model has the collate function as a method
        name = getattr(function, "__name__", held.name) if type(function) is FunctionType else held.name
        self._queue.append(Held(type(instance).__name__, name, function, (*held.path, name), held.is_librarys))
        self._inside(held, [instance])

    def _function(self, held: Held) -> None:
        function = held.value
        code, space = function.__code__, function.__globals__
        cells = [(name, _content(cell)) for name, cell in zip(code.co_freevars, function.__closure__ or ())]  # noqa: B905
        if not _is_read(str(space.get("__name__"))):  # but a decorator or a pipeline's stage holds the user's function
            self._inside(held._replace(is_librarys=True), (value for _, value in cells))
            return
        self.functions.append(held)
        names = names_in(code)
        for name in sorted(names - self.names):
            self._queue += self._unnamed.pop(name, ())
        self.names |= names
        variables = [(name, value) for name, value in cells if name != "__class__"]
        for name in _globals_in(code):
            if name in space and (is_users(code.co_filename) or type(space[name]) is FunctionType):
                variables.append((name, space[name]))
        self._queue += (Held("", name, value, (*held.path, name)) for name, value in variables)
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))  # noqa: B905
        for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._queue.append(Held(code.co_name, name, value, (*held.path, name)))

    def _object(self, held: Held) -> None:
        kind = type(held.value)
        if _is_opaque(kind):
            return
        attributes, packages = attributes_of(held.value), packages_of(kind)
        if "DataLoader" in class_names(kind):
            attributes = {name: attributes.get(name) for name in ("dataset", "collate_fn")}
        is_aware = not packages.isdisjoint(_WORKER_AWARE) or "IterDataPipe" in class_names(kind)
        follows_all = is_aware or not _STOCK.isdisjoint(_package(each) for each in kind.__mro__ if _fetches(each))
        if "Module" in class_names(kind):
            for part in _OF_A_MODULE:
                attributes |= attributes.pop(part, None) or {}
        is_users_class = not _package(kind)
        for name, value in attributes.items():
            if name == "model" and not is_users_class:
                continue  # a library's collator asks it only how to pad
            is_librarys = is_aware and not (is_users_class and name in self.names)
            each = Held(kind.__name__, name, value, (*held.path, name), is_librarys)
            if not follows_all:
                self._once_named([each])
            elif "_hooks" not in name:
                self._queue.append(each)
        self._members(held, kind, kind.__name__)

    def _members(self, held: Held, kind: type, owner: str) -> None:
        for depth, base in enumerate(kind.__mro__):
            if _is_read(base.__module__):
                self._once_named(
                    Held(owner, name, _function_of(member), (*held.path, depth, name))
                    for name, member in vars(base).items()
                    if (id(held.value) not in self._not_called if name in FETCHING else not name.startswith("__"))
                )


def items_of(container: Any) -> Any:
    """Past any method of a subclass."""
    kind = type(container)
    if issubclass(kind, dict):
        return dict.values(container)
    base: Any = next(base for base in CONTAINERS if issubclass(kind, base))
    return container if kind is base else list(base.__iter__(container))


def attributes_of(value: Any) -> dict[str, Any]:
    """Past `__getattr__` and properties."""
    attributes = dict(instance_dict(value))
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    return attributes


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """Strings too, which `getattr` may be given."""
    words = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    inner = (names_in(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(code.co_names).union(words, *inner)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> list[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return sorted(own.union(*(_globals_in(each) for each in code.co_consts if type(each) is CodeType)))


def class_names(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__}


def packages_of(kind: type) -> set[str]:
    return {_package(base) for base in kind.__mro__}


def _package(kind: type) -> str:
    """The user's own `datasets.py` is no library."""
    return _library(str(kind.__module__))


@functools.lru_cache(maxsize=1024)
def _library(module: str) -> str:
    file = vars(sys.modules[module]).get("__file__") if sys.modules.get(module) is not None else "?"
    return "" if file and is_users(file) else module.partition(".")[0]


def _is_read(module: str) -> bool:
    package = _library(str(module))
    return not any(package in each for each in (_STOCK, _WORKER_AWARE, _OPAQUE, sys.stdlib_module_names))


def _is_opaque(kind: type) -> bool:
    return _package(kind) in _OPAQUE or not _OPAQUE_CLASSES.isdisjoint(class_names(kind))


def _fetches(kind: type) -> bool:
    """Whether the class has fetching code of its own, unlike the bases that every dataset or module has."""
    return kind.__name__ not in ("Dataset", "IterableDataset", "Module") and any(
        name in vars(kind) for name in FETCHING
    )


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]


def _function_of(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.fget if type(member) is property else member


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
