"""A rank's lost time that no cause has answered for yet."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from unstall.analysis.loop.host_time import by_category, spans_in
from unstall.analysis.loop.idle import Spans
from unstall.simulation.scenario import Scenario
from unstall.timeline.arrays import is_among
from unstall.timeline.table import Array, Floats, Integers, Intervals


@dataclass(frozen=True, eq=False)
class SpanLosses(Intervals):
    span: Integers  # each at most once
    lost: Floats

    @property
    def total(self) -> float:
        return float(self.lost.sum())


@dataclass(frozen=True, eq=False)
class Portion:
    """The part of the remainder that a cause answers for."""

    spans: SpanLosses = field(default_factory=SpanLosses.of)
    categories: tuple[int, ...] = ()  # the rest of its time is spread evenly over these
    scenario: Scenario | None = None  # the replay with its fix, from which later causes measure theirs


@dataclass(frozen=True, eq=False)
class Remainder:
    """Causes read it, and only the runner subtracts from it."""

    spans: Spans
    seconds: Floats  # for each span; read-only

    def total(self, *categories: int) -> float:
        return float(np.einsum("i,i", self.seconds, is_among(self.spans.category, categories)))

    def by_category(self) -> Floats:
        return by_category(self.spans.category, self.seconds)

    def in_spans(self, spans: Array, most: Array | float = np.inf) -> SpanLosses:
        """What is left in these spans, up to `most` in each."""
        lost = np.minimum(most, self.seconds[spans])
        spans, lost = spans[lost > 0], lost[lost > 0]
        return SpanLosses(self.spans.start[spans], self.spans.end[spans], spans, lost)

    def in_category(self, category: int) -> SpanLosses:
        return self.in_spans(spans_in(self.spans, category))

    def up_to(self, most: Array) -> SpanLosses:
        """`most` has a figure for every span."""
        spans = np.flatnonzero(most > 0)
        return self.in_spans(spans, most[spans])
