"""Tells the job's processes when this host's files have used most of the cap on disk."""

from __future__ import annotations

import contextlib
import os
import time

from unstall.store import folders
from unstall.store.thinning import DETAIL_SHARE
from unstall.store.writer import Writer

# Listing a large folder on a network file system is slow, so it gets at most this share of the time.
_LISTING_BUDGET = 0.005


class DiskUse:
    def __init__(self, writer: Writer, cap: int) -> None:
        self._writer, self._cap = writer, cap
        self._folder, name = os.path.split(writer.path)
        self._host = name.partition("-")[0] + "-"
        self._due = 0.0

    def check(self) -> None:
        start = time.monotonic()
        if self._writer.is_thinning or start < self._due:
            return
        with contextlib.suppress(OSError):
            if not folders.is_thinned(self._folder) and self._used() >= DETAIL_SHARE * self._cap:
                folders.mark_thinned(self._folder)
        if folders.is_thinned(self._folder):
            self._writer.start_thinning()
        self._due = start + (time.monotonic() - start) / _LISTING_BUDGET

    def _used(self) -> int:
        with os.scandir(self._folder) as entries:
            return sum(entry.stat().st_size for entry in entries if entry.name.startswith(self._host))
