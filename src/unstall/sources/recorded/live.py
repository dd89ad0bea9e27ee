"""A run that is still being written, of which only the latest stretch is kept."""

from __future__ import annotations

from pathlib import Path

from unstall.sources.recorded.run import source_of
from unstall.store import notes
from unstall.store.follow import Follower
from unstall.store.format import MARKS
from unstall.timeline.facts import Launch
from unstall.timeline.model import Source


class LiveRun:
    """With `only`, the name of one training process's file, it reads just that and its workers'."""

    def __init__(self, folder: Path, window_s: float, only: str | None = None) -> None:
        self.folder, self.window_s = folder, window_s
        self.has_ended = False
        self.has_earlier_records = False  # from before the window
        self.is_unreadable = False
        self._follower = Follower(folder, window_s, only)

    @property
    def bytes_read(self) -> int:
        return self._follower.bytes_read

    def poll(self) -> Source:
        """It must be read before the next call."""
        recording = self._follower.poll()
        launchers = [log for log in recording.logs if log.notes(Launch)]
        others = [log for log in recording.logs if not log.is_worker]
        self.has_ended = bool(others) and all(log.ended or log.notes(notes.Exit) for log in launchers or others)
        self.has_earlier_records = self._follower.has_forgotten(MARKS)
        self.is_unreadable = bool(recording.damage) and not recording.logs
        return source_of(recording)
