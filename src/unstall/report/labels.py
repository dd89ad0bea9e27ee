"""What source lines and categories of time are called in every output."""

from __future__ import annotations

import os
import re

from unstall.report.document import SourceLine
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.timeline.stacks import Line

MODEL = "model"
_LIBRARY_ROOT = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")
_LABELS = {"other": "loop code", "gc": "garbage collection", "peers": "collective wait"}


def place_of(line: Line) -> str:
    """`file:line`, as short as it can be while an editor started here can still open it."""
    if not line.line:  # an operator or a module of a trace
        return line.file
    file = line.file.removeprefix(_here()) if line.is_users else _LIBRARY_ROOT.sub("", line.file)
    return f"{file}:{line.line}"


def code_of(line: Line) -> str:
    return line.source or (f"in {line.function}()" if line.line else "")


def source_line(line: Line) -> SourceLine:
    return SourceLine(place_of(line), code_of(line))


def _here() -> str:
    try:
        return os.getcwd().rstrip(os.sep) + os.sep
    except FileNotFoundError:  # the working folder was deleted
        return ""


def phase_label(category: str) -> str:
    """For the host's time in a category."""
    return _LABELS.get(category, category.replace("_", " "))


def category_label(category: str) -> str:
    """For the time lost in a category. In useful work, that is a wait for the GIL or code that is not tensor work."""
    return f"stalls in {category}" if Category[category] in MODEL_CATEGORIES else phase_label(category)


def colour_name(category: str) -> str:
    """For the time lost in a category."""
    return "gil" if Category[category] in MODEL_CATEGORIES else category
