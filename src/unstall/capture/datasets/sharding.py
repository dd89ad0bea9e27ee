"""Whether an iterable dataset gives each worker its own share. If not, every added worker repeats the data."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

from unstall.capture.datasets.libraries import facts_of, is_from, library_of
from unstall.capture.datasets.reach import Reach, attributes_of
from unstall.capture.datasets.source import Function, calls_in, definition_of, is_store, is_worker_seed, last_name

_SPLITTING_CALL = re.compile(r"^(range|arange|islice|slice|divmod|linspace)$|shard|split|chunk|partition")
_SHUFFLES = ("shuffle", "permutation", "randperm", "sample")
_MOST_PASSES = 8


def shards_itself(dataset: Any, worker_init_fn: Any = None) -> bool:
    if is_from(dataset, "torch", "ChainDataset"):
        parts = attributes_of(dataset).get("datasets")
        return isinstance(parts, list | tuple) and all(shards_itself(part, worker_init_fn) for part in parts)
    reach = Reach({"dataset": dataset, "worker_init_fn": worker_init_fn})
    if streams := [held.value for held in reach.values if library_of(held.value) and not held.is_librarys]:
        return all(map(_library_shards, streams))
    if "split_by_worker" in reach.names:
        return True
    if not {"get_worker_info", "num_workers"} <= reach.names or ("id" not in reach.names and worker_init_fn is None):
        return False
    codes = [(held.name, held.value.__code__) for held in reach.functions]
    return _splits(tuple((name, node) for name, code in codes if (node := definition_of(code, code.co_filename))))


def _library_shards(dataset: Any) -> bool:
    if library_of(dataset) != "webdataset":
        return True
    facts = facts_of(dataset)
    return bool(facts["split_by_worker"] or facts["resampled"])


@functools.lru_cache(maxsize=64)
def _splits(functions: tuple[tuple[str, Function], ...]) -> bool:
    """Whether the number of workers divides or strides something. A stream that only seeds by worker never does so."""
    counts = {"num_workers"}  # the names of all that is computed from it
    for _ in range(_MOST_PASSES):
        found = {name for held_as, node in functions for name in _derived(held_as, node, counts, functions)}
        if found <= counts:
            break
        counts |= found
    splits = [(node, lines) for _, node in functions if (lines := list(_splitting_lines(node, counts)))]
    return bool(splits) and not any(_shuffles_apart(node, max(lines)) for node, lines in splits)


def _uses(node: ast.AST | None, names: set[str]) -> bool:
    return node is not None and any(last_name(each) in names for each in ast.walk(node))


def _derived(
    held_as: str, function: Function, counts: set[str], functions: tuple[tuple[str, Function], ...]
) -> Iterator[str]:
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and _uses(node.value, counts):
            yield from (last_name(each) for each in ast.walk(node) if is_store(each) and last_name(each))
        elif isinstance(node, ast.Return) and _uses(node.value, counts):
            yield held_as
        elif isinstance(node, ast.Call):
            yield from (each.arg for each in node.keywords if each.arg and _uses(each.value, counts))
            for callee in (callee for name, callee in functions if name == last_name(node.func)):
                names = [each.arg for each in callee.args.args if each.arg not in ("self", "cls")]
                for at, argument in enumerate(node.args):
                    if _uses(argument, counts):
                        yield from names[at:] if isinstance(argument, ast.Starred) else names[at : at + 1]


def _splitting_lines(function: Function, counts: set[str]) -> Iterator[int]:
    for node in ast.walk(function):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.Div | ast.FloorDiv):
            operands: list[Any] = [node.right]
        elif isinstance(node, ast.Slice):
            operands = [node.step]
        elif isinstance(node, ast.Call) and _SPLITTING_CALL.search(last_name(node.func)):
            operands = [*node.args, *node.keywords]
        else:
            continue
        if any(_uses(operand, counts) for operand in operands):
            yield node.lineno


def _shuffles_apart(function: Function, split_line: int) -> bool:
    """Whether each worker shuffles in its own way before it takes its share, so that the shares overlap."""
    own = {"id", "initial_seed"}
    assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: node.lineno):
        if _differs_by_worker(node.value, own):
            own |= {last_name(each) for each in ast.walk(node) if is_store(each) and last_name(each)}
    is_seeded = any(
        last_name(call.func) in ("seed", "manual_seed") and not _differs_by_worker(call, own)
        for call in calls_in(function)
    )
    for call in calls_in(function):
        if call.lineno < split_line and last_name(call.func) in _SHUFFLES and isinstance(call.func, ast.Attribute):
            is_global = last_name(call.func.value) in ("random", "torch") and not call.keywords
            if (is_global and not is_seeded) or _differs_by_worker(call.func.value, own):
                return True
    return False


def _differs_by_worker(node: ast.AST, own: set[str]) -> bool:
    return _uses(node, own) or any(map(is_worker_seed, ast.walk(node)))
