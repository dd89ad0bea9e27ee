"""How the ranks and launchers of a job with `--steps` or `--for` tell each other how far they are with stopping."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import time
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = "trainers"
# A rank is FINISHING while its saves do. One that has LEFT ended by itself, before the limit.
RUNNING, FINISHING, STOPPED, LEFT = "running", "finishing", "stopped", "left"


@dataclass
class Rank:
    """It writes its file again whenever it has made progress, so one that stays the same is stuck or dead."""

    host: str
    pid: int
    launcher: str | None
    has_other_ranks: bool
    state: str = RUNNING
    written_at: float = 0
    awaits_launcher: bool = False  # to kill it; one that is out of the launcher's reach ends by itself
    tasks: list[int] = field(default_factory=list)  # the processes that its loop started
    idle: list[int] = field(default_factory=list)  # those that only wait for work from it
    ended: list[str] = field(default_factory=list)  # the names of what ends with it

    @property
    def is_alive(self) -> bool:
        """Another host's counts as alive until it says otherwise."""
        if self.host == platform.node() and os.path.exists("/proc/self/stat"):
            try:
                if Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):
                    return False
            except OSError:
                return False
        return self.state != LEFT

    def write(self, run: str) -> bool:
        """Whether it could be written."""
        self.written_at = time.time()
        draft = Path(run, FOLDER, f"{self.host}-{self.pid}.draft")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(vars(self)))
            draft.replace(draft.with_suffix(".json"))
        except OSError:
            return False
        return True


def read_ranks(run: str) -> list[Rank]:
    ranks = []
    for path in Path(run, FOLDER).glob("*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            ranks.append(Rank(**json.loads(path.read_text())))
    return ranks


def count_ranks(run: str) -> int:
    return len(list(Path(run, FOLDER).glob("*.json")))


class Stragglers:
    """Waits for the ranks that have not stopped yet, for as long as any of them makes progress."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._seen: set[tuple[int, float]] = set()
        self._changed_at = 0.0

    def are_awaited(self, ranks: list[Rank]) -> bool:
        seen = {(each.pid, each.written_at) for each in ranks if each.state != STOPPED and each.is_alive}
        if seen != self._seen:
            self._seen, self._changed_at = seen, time.monotonic()
        return bool(seen) and time.monotonic() - self._changed_at < self._patience_s
