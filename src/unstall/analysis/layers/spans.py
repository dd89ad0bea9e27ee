"""The layers of each probed step, laid out in time. Only durations are recorded, so each call follows the last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unstall.analysis.layers.calls import layer_calls
from unstall.analysis.rank import Rank
from unstall.timeline.codes import Category
from unstall.timeline.layers import ModuleCalls


class LayerSpan(NamedTuple):
    name: str
    type: str
    phase: str
    start: float
    end: float


def layer_spans(rank: Rank, start: float, end: float) -> Iterator[LayerSpan]:
    """For the steps that begin between two instants; each call comes before those within it."""
    found = layer_calls(rank)
    if found is None:
        return
    backwards = rank.spans.start[rank.spans.category == Category.backward]
    free_from = -np.inf
    for row, step in enumerate((np.searchsorted(rank.steps.time, found.steps.time, side="right") - 1).tolist()):
        begins = float(rank.steps.time[step]) if step >= 0 else -np.inf
        if not start <= begins < end:
            continue
        first, last = np.searchsorted(found.calls.step, [row, row + 1])
        calls = found.calls[first:last]
        calls = calls.replace(parent=np.where(calls.parent < 0, -1, calls.parent - first))
        backward_begins = backwards[np.searchsorted(backwards, begins) :][:1].tolist() * found.trained
        for phase, at in zip(("forward", "backward"), [begins, *backward_begins], strict=False):
            for call, call_start, call_end in _laid_out(calls, phase, max(at, free_from)):
                layer, free_from = calls.layer[call], max(free_from, call_end)
                yield LayerSpan(found.names[layer], found.layers[layer].type, phase, call_start, call_end)


def _laid_out(calls: ModuleCalls, phase: str, at: float) -> Iterator[tuple[int, float, float]]:
    lengths: list[float] = np.nan_to_num(getattr(calls, phase)).clip(min=0).tolist()
    within: dict[int, list[int]] = defaultdict(list)
    for call, parent in reversed(list(enumerate(calls.parent.tolist()))):
        within[parent].append(call)
        if parent >= 0:
            lengths[parent] += lengths[call]

    def place(parent: int, start: float) -> Iterator[tuple[int, float, float]]:
        for call in within[parent] if phase == "backward" else reversed(within[parent]):
            yield call, start, start + lengths[call]
            yield from place(call, start)
            start += lengths[call]

    return place(-1, at)
