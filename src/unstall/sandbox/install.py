"""Protects the Python that it runs in."""

from __future__ import annotations

from . import trackers
from .file_calls import FileCalls
from .layout import Layout
from .libraries import Libraries
from .view import View


def install() -> None:
    layout = Layout.from_environment()
    calls = FileCalls(View(layout))
    calls.install()
    Libraries(calls, layout).install()
    trackers.install(layout)
