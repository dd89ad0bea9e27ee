"""What can be told about a dataset's code without running it."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

_ENTRY_POINTS = ("__getitem__", "__call__", "__getattr__", "forward")
_APPENDS = frozenset({"append", "appendleft", "extend"})
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_LOADS = _ATTRIBUTE_LOADS | {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "IMPORT_FROM"}
_COPIES = frozenset({"COPY", "DUP_TOP"})


@dataclass(frozen=True)
class Usage:
    read: frozenset[str] = frozenset()
    """Every attribute and variable that the code reads, and each text that may name one."""
    read_on_self: frozenset[str] = frozenset()
    globals: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    """What it assigns, counts in or appends to: counters, logs, and files that are opened on first use."""

    def __or__(self, other: Usage) -> Usage:
        return Usage(*map(operator.or_, vars(self).values(), vars(other).values()))


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    read, read_on_self, written, loaded = set(), set(), set(), ""
    own_names = {"self", *code.co_varnames[: min(code.co_argcount, 1)]}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step in itertools.pairwise(steps[:1] + steps):
        name = step.argval
        on_self = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and before.argrepr.split(", ")[-1] in own_names
        sets_attribute = step.opname == "STORE_ATTR" and (on_self or before.opname in ("SWAP", "ROT_TWO"))
        if (
            sets_attribute
            or step.opname == "STORE_GLOBAL"
            or (step.opname == "STORE_DEREF" and name in code.co_freevars)
        ):
            written.add(name)  # self.a = b, a.b += c, global a, nonlocal a
        elif step.opname == "DUP_TOP_TWO" or (before.opname in _COPIES and (step.opname == "COPY" or name == "value")):
            written.add(loaded)  # a[b] += c, a.value += b
        elif step.opname in _ATTRIBUTE_LOADS and name in _APPENDS and before.opname in _LOADS:
            written.add(before.argval)
        elif step.opname in _LOADS:
            read.add(loaded := name)
            if on_self and step.opname in _ATTRIBUTE_LOADS:
                read_on_self.add(name)
        elif step.opname.startswith(("STORE", "POP_")):
            loaded = ""
    read |= {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
    global_names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    usage = Usage(*map(frozenset, (read, read_on_self, global_names, written)))
    return functools.reduce(Usage.__or__, map(usage_of, _nested(code)), usage)


def usage_of_class(kind: type) -> Usage:
    """Of the methods that making a sample reaches."""
    names, usage = list(_ENTRY_POINTS), Usage()
    for name in names:
        for base in kind.__mro__:
            for method in functions_in(vars(base).get(name)):
                usage |= usage_of(method.__code__)
        names += sorted(usage.read_on_self - {*names})
    return usage


def functions_in(member: Any) -> Iterator[FunctionType]:
    """Looks through properties and decorators."""
    if isinstance(member, FunctionType):
        yield member
    if isinstance(member, property):
        yield from functions_in(member.fget)
    elif isinstance(member, staticmethod | classmethod):
        yield from functions_in(member.__func__)
    elif isinstance(member, functools.cached_property):
        yield from functions_in(member.func)
    elif callable(member) and "__wrapped__" in getattr(member, "__dict__", {}):
        yield from functions_in(member.__wrapped__)


def instructions(code: CodeType) -> list[Any]:
    """What the code does, without its place in the file."""
    constants = [instructions(one) if isinstance(one, CodeType) else one for one in code.co_consts]
    return [code.co_code, code.co_names, constants]


@functools.lru_cache(maxsize=4096)
def library_release(module_name: str) -> str | None:
    """The version of an installed package, which stands for its code. None for the user's own modules."""
    top = module_name.partition(".")[0]
    file = str(getattr(sys.modules.get(module_name), "__file__", None) or "")
    if top in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib"))):
        return ""
    if top in ("unstall", "torch", "numpy") or {"site-packages", "dist-packages"} & {*file.split(os.sep)}:
        return str(getattr(sys.modules.get(top), "__version__", None) or (file and _modified(file)))
    return None


def _modified(file: str) -> float:
    return os.path.getmtime(file) if os.path.exists(file) else 0


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
