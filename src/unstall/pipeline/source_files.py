"""The files that samples are made from, and whether they have changed."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import struct
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unstall.pipeline.cache_file import SUFFIX

STAMP = struct.Struct("<qqq")  # size, then the times of modification and of change, in nanoseconds

_LONGEST_PATH = 4096
_SYSTEM = ("/proc/", "/sys/", "/dev/null", "/dev/urandom", "/dev/random")
_CODE = (".py", ".pyc", ".so")
# In the cache's folder. It lists what decoding writes, such as a log, so that this is not taken for changed data.
_OUTPUTS_NAME = ".unstall-outputs"
_MAX_OUTPUTS = 64


def stamp(path: str) -> bytes:
    """Empty if there is no such file."""
    try:
        return _stamp(os.stat(path))
    except (OSError, ValueError):
        return b""


def find(texts: Iterable[str], cache_folder: Path) -> dict[str, bytes]:
    """The stamps of the files that `texts` name, and of all in the folders that they name."""
    # Most texts are no paths. Asking about each would take long on a network disk.
    starts = {"", ".", "..", *os.listdir()}
    named = {text for text in texts if 0 < len(text) < _LONGEST_PATH and text.partition(os.sep)[0] in starts}
    # These hold far more than a dataset, and change all the time.
    wide = [Path.cwd(), *Path.cwd().parents, Path.home(), Path(tempfile.gettempdir())]
    visited = {_identity(os.stat(folder)) for folder in wide if os.path.isdir(folder)}
    stamps: dict[str, bytes] = {}
    for text in sorted(named):  # A folder comes before its files.
        if text not in stamps and not (text + os.sep).startswith(_SYSTEM):
            _visit(text, stamps, visited)
    outputs = _outputs(cache_folder)
    return {path: found for path, found in stamps.items() if not (outputs and os.path.abspath(path) in outputs)}


def note_outputs(paths: Iterable[str], cache_folder: Path) -> None:
    known = _outputs(cache_folder)
    new = {os.path.abspath(path) for path in paths if os.path.isfile(path)} - known
    if new and len(known) < _MAX_OUTPUTS:
        with contextlib.suppress(OSError), open(cache_folder / _OUTPUTS_NAME, "ab") as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in new))


@dataclass
class Opened:
    read: dict[str, bytes] = field(default_factory=dict)
    """Each with its stamp from just before."""
    written: set[str] = field(default_factory=set)


class _Thread(threading.local):
    opened: Opened | None = None


_thread = _Thread()


@contextlib.contextmanager
def record_opens() -> Iterator[Opened]:
    """Of this thread, through Python. Native readers are not seen."""
    _install_hook()
    outer, opened = _thread.opened, Opened()
    _thread.opened = opened
    try:
        yield opened
    finally:
        _thread.opened = outer
        opened.read = {path: found for path, found in opened.read.items() if path not in opened.written}


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _thread.opened) is not None and not isinstance(arguments[0], int):
        path, flags = os.fsdecode(arguments[0]), arguments[2]
        if path.startswith(_SYSTEM) or path.endswith((*_CODE, SUFFIX)) or "__pycache__" in path:
            return
        if flags & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_EXCL):
            opened.written.add(path)
        elif not os.path.isdir(path):
            opened.read.setdefault(path, stamp(path))


def _visit(path: str, stamps: dict[str, bytes], visited: set[tuple[int, int]]) -> None:
    try:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size:
            stamps[path] = _stamp(status)
        elif stat.S_ISDIR(status.st_mode) and _identity(status) not in visited:
            visited.add(_identity(status))
            for name in sorted(os.listdir(path)):
                if not name.startswith(".") and not name.endswith((*_CODE, SUFFIX)):
                    _visit(os.path.join(path, name), stamps, visited)
    except (OSError, ValueError):
        pass


def _outputs(cache_folder: Path) -> set[str]:
    try:
        return {*os.fsdecode((cache_folder / _OUTPUTS_NAME).read_bytes()).split("\0")}
    except OSError:
        return set()


def _stamp(status: os.stat_result) -> bytes:
    return STAMP.pack(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
