"""What only a profiler trace has: every call of the host's, and every kernel by name."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.timeline.arrays import take
from unstall.timeline.table import Array, Codes, Flags, Integers, Intervals, Table


class CallKind(enum.IntEnum):
    FUNCTION = 0  # of Python
    MODULE = 1
    ANNOTATION = 2  # by `record_function`
    OPERATOR = 3
    # The rest are calls into CUDA or ROCm.
    LAUNCH = 4  # of a kernel or a graph
    COPY = 5
    SYNC = 6
    SETUP = 7  # allocating, freeing, loading kernels or building a graph
    RUNTIME = 8


class KernelKind(enum.IntEnum):
    """What a kernel or an operator computes. The names are keys of a report."""

    other = 0
    matrix = 1
    attention = 2
    convolution = 3
    elementwise = 4
    communication = 5
    copy = 6


@dataclass(frozen=True, eq=False)
class HostCalls(Intervals):
    """By thread, and then in order of start, so a call comes after the one that it is in.

    A large trace has millions, so its integers have only 32 bits.
    """

    thread: Integers
    kind: Codes  # CallKind
    computes: Codes  # KernelKind
    name: Integers  # in `Traced.names`
    parent: Integers
    stack: Integers  # in `Timeline.stacks`. It begins with the call itself, or for a runtime call with its caller

    def innermost(self, is_wanted: Flags) -> Integers:
        """For each call, the closest wanted one among itself and those that it is in, or -1."""
        return _follow(np.where(is_wanted, np.arange(len(self), dtype=np.int32), self.parent))

    def outermost(self, is_wanted: Flags) -> Integers:
        closest = self.innermost(is_wanted)
        above = take(closest, self.parent, -1)
        return _follow(np.where(is_wanted & (above >= 0), above, closest))


def _follow(pointers: Array) -> Integers:
    """To the row that points at itself, or to -1. Each round doubles the distance covered."""
    pointers = np.append(pointers, np.full(1, -1, pointers.dtype))
    while not np.array_equal(further := pointers[pointers], pointers):
        pointers = further
    return pointers[:-1]


@dataclass(frozen=True, eq=False)
class Kernels(Table):
    """A row for each row of a device's work, so copies and memsets are here too."""

    name: Integers  # in `Traced.names`
    stream: Integers
    call: Integers  # that launched it, or -1 if the trace does not have that
    computes: Codes  # KernelKind
    is_full_fp32: Flags  # matrix work that its name shows to use no tensor cores
    is_transfer: Flags  # a copy to or from the host
    is_multi_tensor: Flags  # it works on a list of tensors at once


@dataclass(frozen=True, eq=False)
class LoaderWaits(Intervals):
    """Each next() of a DataLoader. A trace tells no more of a loader than this, so it has no `Timeline.loaders`."""

    has_workers: Flags
    stack: Integers


@dataclass(frozen=True, eq=False)
class Traced:
    window: tuple[float, float]  # it stands for the loop
    steps: Intervals  # on the host
    has_step_marks: bool = True  # if not, each optimizer update ends a step; with none, the window is one step
    calls: HostCalls = field(default_factory=HostCalls.of)
    names: Sequence[str] = ()
    training_threads: Sequence[int] = ()  # the timeline's own, and those that ran its backward passes
    next_calls: LoaderWaits = field(default_factory=LoaderWaits.of)  # of the training thread, in the window
    is_ddp: bool = False  # every rank holds the whole model
