"""Numbers the batches that a worker makes, and knows them again when its feeder thread sends them."""

from __future__ import annotations

from collections import deque

_MAX_UNSENT = 256


class WorkerOutput:
    def __init__(self) -> None:
        self.generation = -1
        self._made = 0
        self._unsent: deque[tuple[int, int, int]] = deque(maxlen=_MAX_UNSENT)

    @property
    def position(self) -> tuple[int, int]:
        return self.generation, self._made

    def begin_generation(self) -> None:
        self.generation += 1
        self._made = 0

    def add(self, batch: object) -> int:
        seq, self._made = self._made, self._made + 1
        if batch is not None:
            self._unsent.append((id(batch), self.generation, seq))
        return seq

    def take(self, batch: object) -> tuple[int, int] | None:
        """The generation and number of a batch about to be sent. They go in the order that they were made."""
        if self._unsent and self._unsent[0][0] == id(batch):
            return self._unsent.popleft()[1:]
        return None
