"""What a function's source says that it reads and writes."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

MUTATORS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "remove", "clear"}
    | {"add_", "sub_", "mul_", "copy_", "fill_", "fill"}
)
SEEDERS = frozenset({"seed", "manual_seed"})
_GENERATORS = frozenset({"default_rng", "RandomState", "Random", "Generator", "manual_seed"})
Function = ast.FunctionDef | ast.Lambda


@dataclass
class Effects:
    """Each set holds names: of attributes of the first argument, or of variables outside the function."""

    reads: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    item_stores: set[str] = field(default_factory=set)
    mutates: set[str] = field(default_factory=set)  # by a method such as append
    advances: set[str] = field(default_factory=set)  # the new value depends on the old one
    resets: set[str] = field(default_factory=set)  # set at the start, whatever it was
    seeds: set[str] = field(default_factory=set)  # generators that every call makes or seeds
    lazy_generators: set[str] = field(default_factory=set)  # made once, from a seed
    reads_worker_seed: bool = False
    device_call: str | None = None

    @property
    def writes(self) -> set[str]:
        return self.stores | self.item_stores | self.mutates | self.advances


@functools.lru_cache(maxsize=512)
def definition_of(code: CodeType, file: str) -> Function | None:
    """None if its source is gone. Code from different files can compare equal, hence `file`."""
    if code.co_name == "<lambda>":
        nodes = ast.walk(module_of(file))
        return next((each for each in nodes if type(each) is ast.Lambda and each.lineno == code.co_firstlineno), None)
    try:
        block = "".join(inspect.getblock(linecache.getlines(file)[code.co_firstlineno - 1 :]))
    except (tokenize.TokenError, SyntaxError):
        return None
    nodes = ast.walk(_parse(f"if 1:\n{block}" if block[:1].isspace() else block))
    return next((each for each in nodes if type(each) is ast.FunctionDef and each.name == code.co_name), None)


@functools.lru_cache(maxsize=8)
def module_of(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c` and for `c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Call))


def is_store(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


@functools.lru_cache(maxsize=512)
def effects_of(function: Function | None, is_method: bool) -> Effects:
    return Effects() if function is None else _Reader(function, is_method).effects


class _Reader:
    def __init__(self, function: Function, is_method: bool) -> None:
        self.effects = Effects()
        nodes = list(ast.walk(function))
        arguments = [node.arg for node in nodes if isinstance(node, ast.arg)]
        self._self = function.args.args[0].arg if is_method and function.args.args else None
        outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
        self._locals = {*arguments, *(node.id for node in nodes if isinstance(node, ast.Name) and is_store(node))}
        self._locals -= outer
        self._used: set[str] = set()  # so far, other than in a condition
        self._has_looped = False
        for statement in function.body if isinstance(function.body, list) else [function.body]:
            self._visit(statement, is_guarded=False)

    def _name(self, node: ast.AST) -> str | None:
        """`x` for `self.x.y[0]`, and for `x[0]` if `x` is not local."""
        inner = None
        while isinstance(node, ast.Attribute | ast.Subscript):
            inner, node = node, node.value
        if not isinstance(node, ast.Name):
            return None
        if node.id == self._self:
            return inner.attr if isinstance(inner, ast.Attribute) else None
        return None if node.id in self._locals else node.id

    def _visit(self, node: ast.AST, is_guarded: bool) -> None:
        effects = self.effects
        if isinstance(node, ast.If):
            used = set(self._used)
            self._visit(node.test, is_guarded)
            self._used = used
            for statement in (*node.body, *node.orelse):
                self._visit(statement, is_guarded=True)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None:
            self._visit(node.value, is_guarded)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    self._store(each, node.value, isinstance(node, ast.AugAssign), is_guarded)
        elif isinstance(node, ast.Call):
            self._call(node, is_guarded)
        else:
            self._has_looped |= isinstance(node, ast.For | ast.While | ast.Yield | ast.YieldFrom)
            effects.reads_worker_seed |= is_worker_seed(node)
            if name := self._name(node):
                effects.reads.add(name)
                self._used.add(name)
            for child in ast.iter_child_nodes(node):
                self._visit(child, is_guarded or isinstance(child, ast.ExceptHandler))

    def _store(self, target: ast.AST, value: ast.AST, is_update: bool, is_guarded: bool) -> None:
        effects, name = self.effects, self._name(target)
        if name is None:
            return
        is_item = isinstance(target, ast.Subscript)
        is_derived = any(self._name(each) == name for each in ast.walk(value))
        is_whole = last_name(target) == name
        (effects.stores if is_whole else effects.item_stores).add(name)
        is_counted = is_derived and (is_whole or any(isinstance(each, ast.BinOp) for each in ast.walk(value)))
        if is_update or is_counted or (name in self._used and is_whole and not is_guarded):
            effects.advances.add(name)
        elif not is_guarded and not is_item and not self._has_looped:
            effects.resets.add(name)
        if constructors := [call for call in calls_in(value) if last_name(call.func) in _GENERATORS]:
            if not is_guarded:
                effects.seeds.add(name)
            elif any(call.args or call.keywords for call in constructors):
                effects.lazy_generators.add(name)

    def _call(self, call: ast.Call, is_guarded: bool) -> None:
        effects, called = self.effects, last_name(call.func)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        name = receiver and self._name(receiver)
        effects.reads_worker_seed |= called == "initial_seed"
        if receiver is not None and called in ("cuda", "xpu", "pin_memory"):
            effects.device_call = f".{called}()"
        if name and called in SEEDERS and not is_guarded:
            effects.seeds.add(name)
        if call.args and (passed := self._name(call.args[0])) and called in ("next", "shuffle"):
            (effects.advances if called == "next" else effects.item_stores).add(passed)
        if name and called in MUTATORS:
            effects.mutates.add(name)
        else:
            self._visit(receiver or call.func, is_guarded)
        for argument in (*call.args, *call.keywords):
            self._visit(argument, is_guarded)


def is_worker_seed(node: ast.AST) -> bool:
    """`info.seed`, unlike `self.seed` or `args.seed`."""
    if not isinstance(node, ast.Attribute) or node.attr != "seed":
        return False
    holder = last_name(node.value.func if isinstance(node.value, ast.Call) else node.value).lower()
    return "info" in holder or "worker" in holder or holder in ("w", "wi")
