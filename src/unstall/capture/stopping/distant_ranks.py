"""Reaches the ranks whose hosts write to folders of their own, through the store of the job's process group."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from unstall.store import stops
from unstall.timeline import facts


class DistantRanks:
    """Each method does nothing where the run's folder holds every rank."""

    def __init__(self, folder: str, rank: facts.Placement | None) -> None:
        self._folder = folder
        self._world_size = rank.world_size if rank is not None and rank.in_group else 1
        self._prefix = f"unstall/{rank.attempt if rank else 0}/"

    def first_word(self, proposal: str | None) -> str | None:
        """The proposal that any rank made first."""
        if (store := self._store()) is None:
            return None
        key = self._prefix + "last-step"
        if proposal is None and not store.check([key]):
            return None
        return str(store.compare_set(key, "", proposal or "").decode())

    def report_progress(self) -> None:
        if (store := self._store()) is not None:
            store.add(self._prefix + "progress", 1)

    def wait_until_stopped(self, patience_s: float, pause: Callable[[], object]) -> None:
        """Rank 0's host has the store, so it also waits until the others have seen that all have stopped."""
        if (store := self._store()) is None:
            return
        for key in ("stopped", "seen"):
            store.add(self._prefix + key, 1)
            progress, deadline = None, 0.0
            while (key == "stopped" or _c10d().get_rank() == 0) and store.add(self._prefix + key, 0) < self._world_size:
                if progress != (progress := store.add(self._prefix + "progress", 0)):
                    deadline = time.monotonic() + patience_s
                if time.monotonic() > deadline or self._store() is None:
                    return
                pause()

    def _store(self) -> Any:
        if self._world_size > 1 and stops.count_ranks(self._folder) >= self._world_size:
            self._world_size = 1
        return _c10d()._get_default_store() if self._world_size > 1 and _c10d().is_initialized() else None


def _c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]
