"""Nests the host's events, and gives each its stack."""

from __future__ import annotations

import numpy as np

from unstall.sources.traces.events import Events, Trace, is_runtime
from unstall.timeline.arrays import take
from unstall.timeline.stacks import NO_STACK, Stack
from unstall.timeline.table import Array, Integers
from unstall.timeline.traced import HostCalls

_DEEPEST_STACK = 256


def calls_of(trace: Trace, events: Events, thread: Array, rows: Array) -> tuple[HostCalls, Integers, list[Stack]]:
    """Of these `rows` of the events. With each call's row, and the stacks."""
    order = rows[np.lexsort((trace.roles(events)[rows], -events.end[rows], events.start[rows], thread[rows]))]
    start, end, thread, name = (
        events.start[order],
        events.end[order],
        thread[order],
        events.label[order],
    )
    kind, parent = trace.meanings.role[name], _parents(end, thread)
    stack, stacks = _stacks(trace, name, parent, is_runtime(kind))
    return HostCalls(start, end, thread, kind, trace.meanings.computes[name], name, parent, stack), order, stacks


def _parents(end: Array, thread: Array) -> Array:
    """The closest earlier call of its thread that ends no sooner. A call that ends too soon passes on its own guess."""
    parent = np.arange(len(end), dtype=np.int32) - 1
    parent[np.flatnonzero(np.diff(thread)) + 1] = -1
    rows = np.arange(len(end), dtype=np.int32)
    while len(rows := rows[(parent[rows] >= 0) & (end[parent[rows]] < end[rows])]):
        parent[rows] = parent[parent[rows]]
    return parent


def _stacks(trace: Trace, name: Array, parent: Array, is_left_out: Array) -> tuple[Array, list[Stack]]:
    """One level of nesting at a time, so that Python sees each distinct stack only once."""
    stack, stacks = np.full(len(name), NO_STACK, np.int32), list[Stack]([()])
    children = np.argsort(parent, kind="stable")
    firsts = np.append(0, np.cumsum(np.bincount(parent + 1, minlength=len(name) + 1)))
    level = children[: firsts[1]]
    for _ in range(_DEEPEST_STACK):
        if not len(level):
            break
        stack[level] = take(stack, parent[level], NO_STACK)
        named = level[~is_left_out[level]]
        keys, key = np.unique(stack[named].astype(np.int64) * len(trace.lines) + name[named], return_inverse=True)
        stack[named] = len(stacks) + key
        stacks += [(trace.lines[each % len(trace.lines)], *stacks[each // len(trace.lines)]) for each in keys.tolist()]
        counts = firsts[level + 2] - firsts[level + 1]
        level = children[np.repeat(firsts[level + 2] - np.cumsum(counts), counts) + np.arange(counts.sum())]
    return stack, stacks
