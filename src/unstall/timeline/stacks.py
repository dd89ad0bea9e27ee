"""Lines of code, and the stacks that were sampled or taken at a call. A `stack` column indexes `Timeline.stacks`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from unstall.timeline.table import Codes, Floats, Instants, Integers

NO_STACK = 0


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    function: str = field(compare=False)  # a comprehension on a line is still that line
    source: str = field(default="", compare=False)
    is_users: bool = False
    owner: str = field(default="", compare=False)  # the class of a library's `forward`, `__call__` or the like


Stack = tuple[Line, ...]  # innermost first


def where(stack: Stack) -> Line | None:
    """The innermost line of the user's own code; with none, the library's."""
    return next((line for line in stack if line.is_users), stack[0] if stack else None)


def packages_of(lines: Iterable[Line]) -> set[str]:
    """The folders that these lines of libraries lie in."""
    return {part for line in lines if not line.is_users for part in PurePath(line.file).parts}


@dataclass(frozen=True, eq=False)
class StackSamples(Instants):
    """In order of process, and within a thread in order of time."""

    process: Integers
    thread: Integers
    weight: Floats  # the seconds before `time` that the sample stands for
    stack: Integers
    state: Codes  # ThreadState
    stage: Codes  # Stage


@dataclass(frozen=True, eq=False)
class CallSites(Instants):
    """The caller of each rare activity, such as a save or a compile."""

    activity: Codes
    stack: Integers
