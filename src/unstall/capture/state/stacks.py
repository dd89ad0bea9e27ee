"""Gives each distinct stack a number, and writes it once."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
from types import FrameType

from unstall.capture.hooking.patching import CAPTURE_FOLDER, REDIRECT_NAME
from unstall.masking import mask_line
from unstall.store import notes
from unstall.store.writer import Writer

MAX_DEPTH = 128
MAX_REMEMBERED = notes.STACKS_REMEMBERED
MAX_SOURCE_LENGTH = 200

_PACKAGE = os.path.dirname(os.path.dirname(CAPTURE_FOLDER)) + os.sep
_OURS = tuple(f"{_PACKAGE}{part}{os.sep}" for part in ("capture", "api", "sandbox"))
_PROCESS_START = os.path.join("multiprocessing", "process.py")
# These names say nothing of what a transform does, so its class is recorded too.
_CALLS = frozenset({"__call__", "forward", "transform", "_transform", "apply"})
_DEFINITION = re.compile(r"class (\w+)|def ")

Line = tuple[str, int, str]  # the file, the line's number and the function
Lines = tuple[Line, ...]


def lines_of(frame: FrameType | None) -> Lines:
    """Innermost first, without our own frames or those that a fork inherited."""
    lines: list[Line] = []
    while frame is not None and len(lines) < MAX_DEPTH:
        code = frame.f_code
        file = code.co_filename
        if code.co_name == "_bootstrap" and file.endswith(_PROCESS_START):
            break
        if not file.startswith(_OURS) and code.co_name != REDIRECT_NAME:
            lines.append((file, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(lines)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(("<ipython", "<stdin", "<python-input"))
    if f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file:
        return False
    torch = getattr(sys.modules.get("torch"), "__file__", None) or os.__file__
    libraries = (os.path.dirname(os.__file__), os.path.dirname(torch), os.path.dirname(sys.executable))
    return not file.startswith((_PACKAGE, *(folder + os.sep for folder in libraries)))


class StackTable:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._ids = itertools.count(1)
        self._stacks: dict[Lines, int] = {}
        self._frames: dict[Line, int] = {}
        self._call_sites: dict[tuple[object, ...], int] = {}

    def here(self) -> int:
        return self.number(lines_of(sys._getframe()))

    def at_call_site(self, frame: FrameType) -> int:
        """Cheaper than `here`: calls that share the way up to the user's innermost line get the first one's stack."""
        site: list[object] = []
        caller: FrameType | None = frame
        while caller is not None:
            code = caller.f_code
            site += (code.co_filename, code.co_firstlineno, caller.f_lasti)
            caller = None if is_users(code.co_filename) and code.co_name != REDIRECT_NAME else caller.f_back
        number = self._call_sites.get(key := tuple(site))
        if number is None:
            if len(self._call_sites) >= MAX_REMEMBERED:
                self._call_sites.clear()
            number = self._call_sites[key] = self.number(lines_of(frame))
        return number

    def number(self, lines: Lines) -> int:
        number = self._stacks.get(lines)
        if number is None:
            if len(self._stacks) >= MAX_REMEMBERED:  # forgetting costs a repeated note, and keeps memory flat
                self._stacks.clear()
                self._frames.clear()
                self._call_sites.clear()
            frames = [self._frames.get(line) or self._add_frame(line) for line in lines]
            number = next(self._ids)
            self._writer.note(notes.Stack(number, frames))
            self._stacks[lines] = number
        return number

    def _add_frame(self, line: Line) -> int:
        number = next(self._ids)
        self._writer.note(functools.partial(_describe, number, *line))
        self._frames[line] = number
        return number


def _describe(number: int, file: str, line: int, function: str) -> notes.Frame:
    """The source goes into the recording, which may be read where the file is absent or has changed."""
    if not is_users(file):
        return notes.Frame(
            number, file, line, function, False, owner=_class_at(file, line) if function in _CALLS else ""
        )
    source = mask_line(linecache.getlines(file), line)
    return notes.Frame(number, file, line, function, True, source[:MAX_SOURCE_LENGTH])


def _class_at(file: str, line: int) -> str:
    """From the source, since a code object knows its class only from Python 3.11 on."""
    found = next(filter(None, map(_DEFINITION.match, reversed(linecache.getlines(file)[:line]))), None)
    return (found[1] or "") if found else ""
