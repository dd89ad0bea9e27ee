"""Times our own hooks on one step now and again, so that the report can say what they cost."""

from __future__ import annotations

from time import monotonic_ns
from typing import TYPE_CHECKING

from unstall.store.tables import HOOK_TIMES

if TYPE_CHECKING:
    from unstall.capture.track import Track

FIRST_STEP = 3  # earlier ones pay for what happens once
EVERY = 251  # a prime, so that it does not keep meeting one place in the loop's own cycles


class Meter:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.is_on = False
        self.took_ns = 0
        self.due = FIRST_STEP

    def step_begins(self, track: Track, count: int) -> None:
        if self.is_on:
            track.stream.add(HOOK_TIMES, monotonic_ns(), self.took_ns)
        self.is_on, self.took_ns = not self.is_on, 0
        self.due = count + (1 if self.is_on else min(count, EVERY))
