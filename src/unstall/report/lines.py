"""Source lines as they are shown."""

from __future__ import annotations

import os
import re

from unstall.timeline.stacks import Line

_LIBRARY_ROOT = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


def place_of(line: Line) -> str:
    """`file:line`, as short as it can be while an editor started here can still open it."""
    file = line.file.removeprefix(_here()) if line.is_users else _LIBRARY_ROOT.sub("", line.file)
    return f"{file}:{line.line}"


def code_of(line: Line) -> str:
    return line.source or f"in {line.function}()"


def line_text(line: Line) -> str:
    return f"{place_of(line)}  {code_of(line)}"


def _here() -> str:
    try:
        return os.getcwd().rstrip(os.sep) + os.sep
    except FileNotFoundError:  # the working folder was deleted
        return ""
