"""Decides which batches of an in-process loader are too quick to be worth taking apart."""

from __future__ import annotations

# Taking a batch apart costs tens of microseconds. Of those made faster than this, only one in a few is.
QUICK_NS = 250_000
MEASURED_FIRST = 16
SKIPPED_IN_A_ROW = 31
# After a slow pull all batches are measured again, one for each so much of its length, to catch the next like it.
SLOW_PULL_NS = 1_000_000
WARY_FOR_EACH_NS = 100_000


class Pace:
    """A batch that is skipped still has its pull, with its time and CPU time. The rest is taken to be as before."""

    __slots__ = ("_measure_until", "may_skip", "samples")

    def __init__(self) -> None:
        self.may_skip = 0  # batches
        self.samples = 0  # in a batch that may be skipped
        self._measure_until = MEASURED_FIRST

    def measured(self, seq: int, took_ns: int, samples: int) -> None:
        if took_ns < QUICK_NS and seq >= self._measure_until:
            self.may_skip, self.samples = SKIPPED_IN_A_ROW, samples

    def was_slow(self, seq: int, took_ns: int) -> None:
        self.may_skip = 0
        self._measure_until = max(self._measure_until, seq + took_ns // WARY_FOR_EACH_NS)
