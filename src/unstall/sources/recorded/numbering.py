"""Each process numbers its stacks and names in its own way. A timeline has one numbering for them all."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from unstall.store import notes
from unstall.store.reader import ProcessLog
from unstall.timeline.arrays import take
from unstall.timeline.joins import find_rows
from unstall.timeline.stacks import Line, Stack
from unstall.timeline.table import Array, Integers

T = TypeVar("T", bound=Hashable)


class Numbering:
    """The things that processes refer to by number. One that a process never described is number 0."""

    def __init__(self, by_process: Sequence[Mapping[int, int]]) -> None:
        rows = [(process, *each) for process, own in enumerate(by_process) for each in own.items()]
        self._process, self._own, self._shared = np.array(rows, dtype=np.int64).reshape(-1, 3).T

    def __call__(self, own: Array, process: Array | None = None) -> Integers:
        """With no `process`, the numbers are the first one's."""
        process = np.zeros(len(own), dtype=np.int64) if process is None else process
        return take(self._shared, find_rows((self._process, self._own), (process, own)), 0)


def numbered(by_process: Sequence[Mapping[int, T]], unknown: T) -> tuple[list[T], Numbering]:
    shared = {unknown: 0}
    numbers = [{number: shared.setdefault(each, len(shared)) for number, each in own.items()} for own in by_process]
    return list(shared), Numbering(numbers)


def shared_stacks(logs: Sequence[ProcessLog]) -> tuple[list[Stack], Numbering]:
    """Stacks are compared as tuples of integers, which is quick for thousands of workers."""
    frames: dict[tuple[str, int, str, str, bool, str], int] = {}
    by_process = []
    for log in logs:
        own = {
            each.id: frames.setdefault(
                (each.file, each.line, each.function, each.source, each.is_users, each.owner), len(frames)
            )
            for each in log.notes(notes.Frame)
        }
        by_process.append({each.id: tuple(own[n] for n in each.frames if n in own) for each in log.notes(notes.Stack)})
    stacks, numbering = numbered(by_process, ())
    lines = [Line(*fields) for fields in frames]
    return [tuple(lines[frame] for frame in stack) for stack in stacks], numbering


def stack_of(log: ProcessLog, number: int) -> Stack:
    stacks, numbering = shared_stacks([log])
    return stacks[int(numbering(np.array([number]))[0])]
