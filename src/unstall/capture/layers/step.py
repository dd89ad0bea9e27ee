"""One profiled step: whose each stretch of its time is.

The forward pass is cut into segments, at every module's entry and exit. Autograd numbers its nodes as it makes them,
so a node's number tells which segment made it, and its time in the backward pass goes to that segment. Nothing is put
into the graph, so in-place operations work and gradients are unchanged.
"""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Any

from unstall.capture.accelerators.device import Device
from unstall.capture.layers.catalog import Layer

OUTSIDE = -1  # in place of a call: plain tensor code, such as a loss
FORWARD, BACKWARD = 0, 1
Owner = tuple[int, int] | None  # a segment and a direction
clock_ns = monotonic_ns  # of the host's work on the layers


@dataclass(eq=False)
class Call:
    layer: Layer
    parent: int
    first: int  # its segments, with those of the calls inside it, are `first` up to `end`
    end: int = 0
    nbytes: int = 0
    is_leaf: bool = True


@dataclass
class _Made:
    """From each of these autograd numbers on, a thread's nodes are of this segment."""

    numbers: list[int] = field(default_factory=lambda: [-1])
    segments: list[int] = field(default_factory=lambda: [0])


class ProfiledStep:
    def __init__(self, device: Device | None, next_node_number: Any) -> None:
        self.time = monotonic_ns()
        self.calls: list[Call] = []
        self.open: list[int] = []  # calls
        self.segments = [OUTSIDE]  # to the call that each is in; the first is for nodes of earlier steps
        self.owner: Owner = None
        self.trained = False
        self.first_node_number: int = next_node_number()
        self._device = device
        self._next_node_number = next_node_number
        self._made: dict[int, _Made] = defaultdict(_Made)
        self._stamps: list[Any] = []
        self._owners: list[Owner] = []
        self._trailing: int | None = None  # the segment after a model's call, until more of the pass follows it
        self._left_out: set[int] = set()

    def switch(self, owner: Owner) -> None:
        self.owner = owner
        self._owners.append(owner)
        self._stamps.append(clock_ns() if self._device is None else self._device.record())

    def look_away(self) -> None:
        """Until the next switch, the host does work of ours. A device does not stop for that."""
        if self._device is None:
            self.switch(None)

    def enter(self, layer: Layer) -> int:
        parent = self.open[-1] if self.open else OUTSIDE
        if parent != OUTSIDE:
            self.calls[parent].is_leaf = False
        self.open.append(len(self.calls))
        self.calls.append(Call(layer, parent, len(self.segments)))
        self._trailing = None
        return self.open[-1]

    def leave(self) -> None:
        self.calls[self.open.pop()].end = len(self.segments)
        self._trailing = None if self.open else len(self.segments)

    def begin_segment(self) -> None:
        self.segments.append(self.open[-1] if self.open else OUTSIDE)
        self.work_for((len(self.segments) - 1, FORWARD))

    def work_for(self, owner: Owner) -> None:
        """Its are the time and the autograd nodes from now on."""
        made = self._made[threading.get_ident()]
        made.numbers.append(self._next_node_number())
        made.segments.append(owner[0] if owner else 0)
        self.switch(owner)

    def segment_of(self, node: Any) -> int:
        made = self._made[threading.get_ident()]
        return made.segments[bisect.bisect_right(made.numbers, node._sequence_nr()) - 1]

    def backward_begins(self) -> None:
        self.trained, self._trailing = True, None
        self.switch(None)

    def pass_ends(self) -> None:
        """What came after the model's last call led to no backward pass, so it was the loop's own code."""
        if self._trailing is not None:
            self._left_out.add(self._trailing)
        self.switch(None)

    @property
    def is_spoilt(self) -> bool:
        """By a graph capture, in which no event may be recorded."""
        return None in self._stamps

    def times(self) -> tuple[list[int], list[int]] | None:
        """Each segment's nanoseconds forward, and backward. None until the device has finished the step."""
        if self._device is None:
            intervals: list[int] | None = [end - start for start, end in itertools.pairwise(self._stamps)]
        else:
            intervals = self._device.intervals(self._stamps)
        if intervals is None:
            return None
        times = [0] * len(self.segments), [0] * len(self.segments)
        for owner, interval in zip(self._owners, intervals, strict=False):
            if owner is not None and not (owner[1] == FORWARD and owner[0] in self._left_out):
                times[owner[1]][owner[0]] += max(0, interval)
        return times


def nodes_below(roots: list[Any]) -> Iterator[Any]:
    """The autograd graph, without the leaves' accumulators: they outlive the step, and run right after their user."""
    seen, pending = set(roots), list(set(roots))
    while pending:
        node = pending.pop()
        if edges := node.next_functions:
            yield node
        for following, _ in edges:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
