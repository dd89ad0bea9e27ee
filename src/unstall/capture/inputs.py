"""The size of what a model is given, which tells how much work a step is when no loader has counted its samples."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import islice
from time import monotonic_ns
from typing import Any

from unstall.capture.track import Track
from unstall.store.tables import INPUTS

_MOST_ITEMS, _DEEPEST = 8, 3


class Inputs:
    """Counts a step's first call that builds a graph, and any repeat of it: later modules get the same samples."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._step = -1
        self._site: Hashable = None

    def note(self, track: Track, site: Hashable, arguments: tuple[Any, ...]) -> None:
        torch = self._torch
        if not torch.is_grad_enabled() or torch._C._get_tracing_state():  # a trace would record our calls
            return
        if track.steps.count != self._step:
            self._step, self._site = track.steps.count, site
        if site == self._site and (tensor := self._first_tensor(arguments, _DEEPEST)) is not None:
            track.stream.add(INPUTS, monotonic_ns(), tensor.size(0), tensor.numel())

    def _first_tensor(self, value: Any, depth: int) -> Any:
        """Only plain tensors and containers are looked into, so that none of the job's code runs."""
        if type(value) is self._torch.Tensor:
            return value if not value.is_nested and value.dim() else None
        items = dict.values(value) if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
        for item in islice(items, _MOST_ITEMS if depth else 0):
            if (tensor := self._first_tensor(item, depth - 1)) is not None:
                return tensor
        return None
