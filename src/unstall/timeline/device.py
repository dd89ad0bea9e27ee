"""What an accelerator did for one training thread."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from unstall.timeline.facts import DeviceInfo
from unstall.timeline.table import Codes, Flags, Floats, Instants, Integers, Intervals
from unstall.timeline.traced import Kernels


@dataclass(frozen=True, eq=False)
class DeviceWork(Intervals):
    """The intervals in which a device was busy, in the order in which the host queued them."""

    kind: Codes  # WorkKind
    launched: Floats  # when the host began to queue it
    queued: Floats  # when it had finished doing so


@dataclass(frozen=True, eq=False)
class Syncs(Intervals):
    """Calls in which the host waits for the device, on any thread."""

    thread: Integers
    stack: Integers


@dataclass(frozen=True, eq=False)
class Copies(Syncs):
    """Calls in which the host copies to the device."""

    nbytes: Integers
    pinned: Flags
    non_blocking: Flags
    on_model_stream: Flags


@dataclass(frozen=True, eq=False)
class QueueSamples(Instants):
    """Whether a device had work, asked now and again while the job ran."""

    weight: Floats  # the seconds that each stands for
    is_busy: Flags
    sync: Integers  # the stack of an operator in which the host was waiting for the device, or NO_STACK


@dataclass(frozen=True, eq=False)
class Device:
    info: DeviceInfo
    work: DeviceWork
    # False where each row of `work` is a whole phase, such as a forward pass, with its gaps left out as one.
    shows_gaps: bool = False
    known_until: float = math.inf  # it still had work when the record ended, which may have lasted from here on
    syncs: Syncs = field(default_factory=Syncs.of)
    copies: Copies = field(default_factory=Copies.of)
    samples: QueueSamples = field(default_factory=QueueSamples.of)  # with none, the gaps inside a phase are unknown
    # Only a trace has these.
    kernels: Kernels | None = None
    doubtful: Intervals = field(default_factory=Intervals.of)  # a set in which a launch or its work is missing
    unrecorded: Intervals = field(default_factory=Intervals.of)  # a set whose work was dropped or cut off
    compute_capability: int | None = None  # its major number; NVIDIA's tensor cores take TF32 from 8


@dataclass(frozen=True, eq=False)
class MemoryReadings(Instants):
    """Bytes, of the device's allocator. With none, `in_use` is the process's resident memory."""

    moment: Codes  # Moment
    in_use: Integers
    reserved: Integers
    peak: Integers
