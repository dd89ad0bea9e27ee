"""What a function's bytecode says about the instruction at which it was sampled. None of the job's code is run."""

from __future__ import annotations

import bisect
import dis
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX")
_GLOBALS, _ATTRIBUTES = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD")
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
# The places on the stack that a callee takes, below its arguments.
_CALLEE_SLOTS = 2 if sys.version_info >= (3, 11) else 1
_RESUME = dis.opmap.get("RESUME")


@dataclass(frozen=True)
class Names:
    """Those that a stretch of code uses."""

    globals: frozenset[str]
    attributes: frozenset[str]
    multiplies_matrices: bool


@dataclass(frozen=True)
class Site:
    is_call: bool
    is_iteration: bool  # it takes an item, or enters a `with` block
    root: str | None  # the global that the callee begins with: `np` in `np.linalg.svd(a)`
    callee: str | None  # its last name: `svd`
    # Python handles a signal only after a call or at a loop's end, so a sample also stands for the arithmetic before.
    follows_arithmetic: bool
    around: Names  # in the innermost loop, or else in the function


def is_at_start(code: CodeType, offset: int) -> bool:
    return offset < 0 or code.co_code[offset] == _RESUME


class Bytecode:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self._all = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in self._all]
        self._depths = list(self._stack_depths())
        self._loops = [
            (self._place(each.argval), place)
            for place, each in enumerate(self._all)
            if each.opcode in _JUMPS and each.argval < each.offset and each.opname != "JUMP_BACKWARD_NO_INTERRUPT"
        ]

    def site(self, offset: int) -> Site:
        place = self._place(offset)
        while self._all[place].opname in ("PRECALL", "EXTENDED_ARG"):
            place += 1
        name = self._all[place].opname
        root, callee = self._callee(place) if name in _CALLS else (None, None)
        is_iteration = name in ("FOR_ITER", "BEFORE_WITH", "SETUP_WITH")
        return Site(name in _CALLS, is_iteration, root, callee, self._follows_arithmetic(place), self._around(place))

    def _place(self, offset: int) -> int:
        return max(0, bisect.bisect_right(self._offsets, offset) - 1)

    def _stack_depths(self) -> Iterator[int]:
        """Before each instruction. Only differences within one expression mean anything."""
        depth = 0
        at_targets: dict[int, int] = {}
        for each in self._all:
            yield (depth := at_targets.get(each.offset, depth))
            if each.opcode in _JUMPS:
                at_targets[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
            depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        yield depth

    def _callee(self, call: int) -> tuple[str | None, str | None]:
        before = self._depths[call] + dis.stack_effect(self._all[call].opcode, self._all[call].arg) - 1
        root = name = None
        for place in reversed(range(call)):
            each, depth = self._all[place], self._depths[place] - before
            if each.opname in _ATTRIBUTES and depth <= _CALLEE_SLOTS:
                name = name or each.argval
            if depth <= 0:
                loads = (each for each in self._all[place:call] if each.opname not in ("PUSH_NULL", "EXTENDED_ARG"))
                first = next(loads, each)
                root = first.argval if first.opname in _GLOBALS else None
                break
        return root, name or root

    def _follows_arithmetic(self, place: int) -> bool:
        for earlier in range(place, -1, -1):
            each = self._all[earlier]
            if each.opname in _CALLS and earlier < place:
                break
            is_indexing = each.opname.endswith(("SUBSCR", "SLICE")) or each.argrepr == "[]"
            if each.opname.startswith(("BINARY_", "INPLACE_")) and not is_indexing:
                return True
        return False

    def _around(self, place: int) -> Names:
        loops = [(first, last) for first, last in self._loops if first <= place <= last]
        first = max((first for first, _ in loops), default=0)
        last = max((last for start, last in self._loops if start == first), default=0) if loops else len(self._all)
        body = self._all[first : last + 1]
        return Names(
            frozenset(each.argval for each in body if each.opname in _GLOBALS),
            frozenset(each.argval for each in body if each.opname in _ATTRIBUTES),
            any("MATRIX" in each.opname or each.argrepr in ("@", "@=") for each in body),
        )
