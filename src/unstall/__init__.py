"""Tells you why PyTorch training is waiting, at which line, what to change and how much that will give."""

from __future__ import annotations

import importlib
import os

from unstall.api.counters import count, span, step, tag
from unstall.api.iterables import batches
from unstall.errors import UnstallError

TYPE_CHECKING = False  # importing `typing` for this would cost more than the rest of the module
if TYPE_CHECKING:
    from unstall.api.metrics import metrics
    from unstall.api.recording import environment, record
    from unstall.api.runs import Report, Run, compare, load
    from unstall.api.totals import Snapshot, reset, snapshot

__all__ = [
    "Report",
    "Run",
    "Snapshot",
    "UnstallError",
    "batches",
    "compare",
    "count",
    "environment",
    "load",
    "metrics",
    "record",
    "reset",
    "snapshot",
    "span",
    "step",
    "tag",
]

_LAZY = {
    "metrics": "metrics",
    **dict.fromkeys(("record", "environment"), "recording"),
    **dict.fromkeys(("load", "compare", "Report", "Run"), "runs"),
    **dict.fromkeys(("snapshot", "reset", "Snapshot"), "totals"),
}


def __getattr__(name: str) -> object:
    """These are slow to import, and some need numpy or torch, which `import unstall` must not load."""
    if name == "pipeline":
        return importlib.import_module("unstall.pipeline")
    if name not in _LAZY:
        raise AttributeError(f"module 'unstall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"unstall.api.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__


if os.environ.get("UNSTALL_RUN") or os.environ.get("UNSTALL"):
    importlib.import_module("unstall.api.launcherless").start_from_environment()
