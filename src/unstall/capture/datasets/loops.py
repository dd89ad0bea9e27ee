"""What the loops around `iter(loader)` say that they change, which is known before they have done so."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from unstall.capture.datasets.source import MUTATORS, calls_in, is_store, last_name, module_of

_NAMES_DATA = re.compile(r"dataset|loader|transform|collat|(^|_)(ds|dl)($|_)|(train|val|_)set$")
_INDEXERS = ("loc", "iloc", "at", "iat")


class Writes(NamedTuple):
    """Attributes as `.name`, calls of methods as `name()`, and variables as `name`."""

    in_epochs: frozenset[str]
    in_steps: frozenset[str]
    reads: frozenset[str]  # bare names of attributes


@functools.lru_cache(maxsize=64)
def writes_around(file: str, line: int, is_innermost: bool) -> Writes:
    """For one frame of the user's, of those that lead to `iter(loader)`."""
    nodes = list(ast.walk(module_of(file)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    scopes = [node for node in functions if _holds(node, line)]
    scope: ast.AST = max(scopes, key=lambda node: node.lineno) if scopes else module_of(file)
    loops = [node for node in ast.walk(scope) if isinstance(node, ast.For | ast.While)]
    of_epochs: list[ast.AST] = [loop for loop in loops if _holds(loop, line)]
    of_steps: list[ast.AST] = list(_loops_over_batches(scope, loops, line, is_innermost))
    for callback in (node for node in functions if node.name.startswith("on_") or node.name == "training_step"):
        (of_steps if "step" in callback.name or "batch" in callback.name else of_epochs).append(callback)
    attributes = (node for block in of_epochs + of_steps for node in ast.walk(block) if isinstance(node, ast.Attribute))
    reads = frozenset(node.attr for node in attributes if not _is_own(node) and node.attr != "data")
    return Writes(frozenset(_writes(of_epochs + of_steps, functions)), frozenset(_writes(of_steps, functions)), reads)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or line)


def _loops_over_batches(
    scope: ast.AST, loops: list[ast.For | ast.While], line: int, is_innermost: bool
) -> Iterator[ast.AST]:
    assignments = (node for node in ast.walk(scope) if isinstance(node, ast.Assign) and _holds(node, line))
    iterators = {last_name(target) for node in assignments for target in node.targets}
    for loop in loops:
        nexts = [call.lineno for call in calls_in(loop) if last_name(call.func) == "next"]
        if loop.lineno > line:  # the iterator was made before it
            goes_over_it = isinstance(loop, ast.For) and any(
                last_name(each) in iterators for each in ast.walk(loop.iter)
            )
            takes_batches = bool(iterators) and (goes_over_it or bool(nexts))
        else:  # or in its header, or by a generator that it takes batches from
            takes_batches = line == loop.lineno or line < loop.body[0].lineno or (line in nexts and not is_innermost)
        if takes_batches:
            yield loop


def _writes(blocks: Iterable[ast.AST], functions: list[ast.FunctionDef]) -> Iterator[str]:
    for block in blocks:
        called = {last_name(call.func) for call in calls_in(block) if _is_own(call.func)}
        for part in (block, *(function for function in functions if function.name in called)):
            is_function = isinstance(part, ast.FunctionDef)
            nodes = list(ast.walk(part))
            own = {node.id for node in nodes if isinstance(node, ast.Name) and is_store(node)}
            for node in nodes:
                yield from _written_by(node, is_function, own)


def _is_own(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and last_name(node.value) == "self")


def _written_by(node: ast.AST, is_in_function: bool, own: set[str]) -> Iterator[str]:
    if isinstance(node, ast.Global | ast.Nonlocal):
        yield from node.names
    elif isinstance(node, ast.Call):
        called = last_name(node.func)
        yield f"{called}()"
        if isinstance(node.func, ast.Attribute) and called in MUTATORS:
            yield from _target(node.func.value, own)
        elif called == "shuffle" and node.args:
            yield from _target(node.args[0], own)
        elif called == "setattr" and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
            yield f".{node.args[1].value!s}"
    elif is_store(node) and not (is_in_function and isinstance(node, ast.Name)):
        yield from _target(node, own)


def _target(node: ast.AST, own: set[str]) -> Iterator[str]:
    """`own` are the variables that the loop itself sets, such as a batch or a parameter."""
    while isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in _INDEXERS):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute) and not _is_own(node):  # `self` there owns the loop
        holders = {last_name(each) for each in ast.walk(node.value)}
        if any(map(_NAMES_DATA.search, holders)) or (holders.isdisjoint(own) and node.attr != "data"):
            yield f".{node.attr}"
