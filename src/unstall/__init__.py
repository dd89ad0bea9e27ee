"""Tells you why PyTorch training is waiting, at which line, what to change and how much that will give."""

from __future__ import annotations

import importlib
import os

from unstall.api.counters import count, span, step, tag
from unstall.api.iterables import batches
from unstall.errors import UnstallError

TYPE_CHECKING = False  # importing `typing` for this would cost more than the rest of the module
if TYPE_CHECKING:
    from unstall.api.recording import record
    from unstall.api.runs import Report, Run, load

__all__ = ["Report", "Run", "UnstallError", "batches", "count", "load", "record", "span", "step", "tag"]

_LAZY = {"record": "recording", "load": "runs", "Report": "runs", "Run": "runs"}


def __getattr__(name: str) -> object:
    """These need numpy, which `import unstall` must not load."""
    if name not in _LAZY:
        raise AttributeError(f"module 'unstall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"unstall.api.{_LAZY[name]}"), name)


if os.environ.get("UNSTALL_RUN"):  # a recorded job need not import torch to use the calls above
    importlib.import_module("unstall.capture.install").install_from_environment()
