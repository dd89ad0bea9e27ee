"""Decides which batches of an in-process loader are too quick to be worth taking apart."""

from __future__ import annotations

# Taking a batch apart costs tens of microseconds, and a fraction of one for each sample. Of those made faster than
# either of these, only one in many is.
QUICK_NS = 250_000
QUICK_SAMPLE_NS = 20_000
MEASURED_FIRST = 16
MOST_SKIPPED = 127  # in a row, and never twice as many as the epoch has had
# A next() call is slow if it takes this much beyond its collections and the CPU time of two usual batches. To catch
# the next like it, all are then measured again: one for each so much of the excess, or each tenth of a usual batch.
SLOW_CALL_NS = 1_000_000
WARY_FOR_EACH_NS = 100_000


class Detail:
    """A skipped batch still has the time and CPU time of its next() call. The rest is taken to be as before."""

    __slots__ = ("_measure_until", "_usual_ns", "cpu_share", "may_skip", "paused_ns", "samples")

    def __init__(self) -> None:
        self.may_skip = 0  # batches
        self.samples = 0  # in a batch that may be skipped
        self.cpu_share = 1.0  # of the latest call whose CPU time was read, and that was not slow
        self.paused_ns = 0  # by the collector, since then
        self._usual_ns = 0
        self._measure_until = MEASURED_FIRST

    def measured(self, seq: int, took_ns: int, samples: int, has_stock_collate: bool) -> None:
        """Stack samples of a skipped batch cannot be told to be in collation, which matters if that is the user's."""
        if took_ns < QUICK_NS or (has_stock_collate and took_ns < samples * QUICK_SAMPLE_NS):
            self._usual_ns = took_ns
            if seq >= self._measure_until:
                self.may_skip, self.samples = min(2 * seq - 1, MOST_SKIPPED), samples

    def call_ended(self, seq: int, took_ns: int, cpu_ns: int) -> None:
        excess, self.paused_ns = took_ns - min(cpu_ns, 2 * self._usual_ns + self.paused_ns), 0
        if excess > SLOW_CALL_NS:
            self.may_skip = 0
            self._measure_until = max(self._measure_until, seq + excess // max(WARY_FOR_EACH_NS, self._usual_ns // 10))
        else:
            self.cpu_share = cpu_ns / max(1, cpu_ns, took_ns)
