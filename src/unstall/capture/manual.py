"""What the user's own calls record: spans, counts, tags, steps and batches."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from time import monotonic_ns

from unstall.capture.loaders.iterables import Iterables
from unstall.capture.recorder import Recorder
from unstall.store.tables import MARKED_STEPS, NEXT_TAGS
from unstall.timeline.codes import UNKNOWN, Stage


class Manual:
    """Each kind of call has its own guard, so that a bad argument to one leaves the others on."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.iterables = Iterables(recorder, recorder.guard("batches"))
        self.begin_span = recorder.guard("span").guarded(self._begin_span)
        self.end_span = recorder.guard("span").guarded(self._end_span)
        self.count = recorder.guard("count").guarded(self._count)
        self.tag = recorder.guard("tag").guarded(self._tag)
        self.step = recorder.guard("step").guarded(self._step)

    def _begin_span(self, name: str) -> None:
        self.recorder.opened().counters.begin_span(name)

    def _end_span(self, name: str) -> None:
        self.recorder.session.counters.end_span(name)

    def _count(self, name: str, amount: float) -> None:
        self.recorder.opened().counters.count(name, _number(name, amount))

    def _tag(self, names: tuple[str, ...], counts: Mapping[str, float]) -> None:
        session = self.recorder.open_session
        if session is None:
            return
        # A worker makes one batch at a time, so its helper threads work on that one.
        track = self.recorder.local.track or (session.training if session.is_worker else None)
        if track is None:
            return
        tags = track.tags
        for name, count in [*((name, 1) for name in names), *counts.items()]:
            number, count = session.names.number(name), _number(name, count)
            if tags is not None:
                tags[number] = tags.get(number, 0) + count
            elif track.stage == Stage.FETCH and track.epoch is not None:  # a quick batch, with no row of its own
                epoch = track.epoch
                track.stream.add(NEXT_TAGS, epoch.id, UNKNOWN, epoch.delivered.get(UNKNOWN, 0), number, count)
            elif track.latest_batch is not None:
                track.stream.add(NEXT_TAGS, *track.latest_batch, number, count)

    def _step(self) -> None:
        track = self.recorder.track()
        if not track.is_worker:
            track.steps.marked += 1
            track.stream.add(MARKED_STEPS, monotonic_ns())
            self.recorder.step_marked(track)


def _number(name: str, amount: object) -> float:
    """Reading a tensor on a device would make the host wait for it, so only those on the host are read."""
    if not (isinstance(amount, numbers.Real) or getattr(amount, "is_cpu", False)):
        raise TypeError(f"{name!r} takes a number or a CPU tensor, not a {type(amount).__name__}")
    value: float = amount.item() if hasattr(amount, "item") else amount  # type: ignore[assignment]
    return value if math.isfinite(value) else 0
