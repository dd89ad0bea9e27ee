"""Ends a job early, for `--steps` and `--for`."""

from __future__ import annotations

import contextlib
import os
import time

from unstall.capture.options import Options
from unstall.store.folders import STOP

# Long enough for every rank to read the agreed step before it gets there.
AGREEMENT_S = 1.5


class Limit:
    """Ranks must stop at one step, or some would wait for ever in a collective. They agree through a file."""

    def __init__(self, options: Options) -> None:
        self.last_step = options.steps
        self._options = options
        self._path = os.path.join(options.folder, STOP)
        self._started: float | None = None
        self._agreed = False

    @property
    def reason(self) -> str:
        if self.last_step == self._options.steps:
            return f"after {self.last_step} steps, as --steps asked"
        return f"after {self._options.seconds:g} s, as --for asked"

    def is_reached(self, steps_done: int) -> bool:
        if self._started is None:
            self._started = time.monotonic()
        return self.last_step is not None and steps_done >= self.last_step

    def poll(self, steps_done: int, world_size: int) -> None:
        """Called on the writing thread."""
        seconds = self._options.seconds
        if seconds is None or self._started is None or self._agreed:
            return
        elapsed = time.monotonic() - self._started
        if elapsed >= seconds:
            margin = int(steps_done / elapsed * AGREEMENT_S) + 1 if world_size > 1 else 0
            self.announce(steps_done + margin)
        with contextlib.suppress(OSError, ValueError), open(self._path) as file:
            agreed = int(file.read())
            self.last_step, self._agreed = min(agreed, self.last_step or agreed), True

    def announce(self, last_step: int) -> None:
        """Tell the other ranks and the launcher. The first word stands."""
        with contextlib.suppress(OSError), open(self._path, "x") as file:
            file.write(str(last_step))
