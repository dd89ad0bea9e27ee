"""The timeline of one training thread, and the sources that give timelines."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from unstall.timeline.codes import Category
from unstall.timeline.device import Device, MemoryReadings
from unstall.timeline.facts import Blocker, DdpSettings, DeviceInfo, Placement
from unstall.timeline.host import BlockedSamples, CpuTotals, Host, ReadTotals
from unstall.timeline.layers import LayerTimeline
from unstall.timeline.loading import LoaderTimeline
from unstall.timeline.process import Process
from unstall.timeline.stacks import CallSites, Stack, StackSamples
from unstall.timeline.table import Codes, Flags, Floats, Instants, Integers, Intervals
from unstall.timeline.traced import Traced

MAIN = 0  # the training process's place in `Timeline.processes`; its workers follow
CPU = DeviceInfo("cpu")


class Data(enum.Enum):
    """What a source may be unable to tell. An empty table of a known kind means that nothing happened."""

    DEVICE_TIME = enum.auto()  # when the device was busy, and so all lost time
    SYNCS = enum.auto()  # and copies
    STACKS = enum.auto()  # sampled ones, which also show waits for the GIL
    LOADER_CALLS = enum.auto()
    MODEL_CALLS = enum.auto()  # forward, backward and the optimizer
    COLLECTIVES = enum.auto()
    FETCHES = enum.auto()
    COLLECTIONS = enum.auto()
    COMPILES = enum.auto()


@dataclass(frozen=True, eq=False)
class HostSpans(Intervals):
    """What the thread was doing. Spans touch and never nest: where activities do, the innermost holds the time."""

    activity: Codes  # Activity
    begins: Flags  # False where an activity goes on after one inside it


@dataclass(frozen=True, eq=False)
class StepStarts(Instants):
    """When each batch first reached the model."""

    evaluating: Flags  # with gradients off


@dataclass(frozen=True, eq=False)
class InferenceCalls(Instants):
    """The first call to the model in each series of steps that do not train."""

    stack: Integers
    in_eval_mode: Flags


@dataclass(frozen=True, eq=False)
class ModelInputs(Instants):
    """The first tensor that a model was given, in a step that no loader fed."""

    rows: Integers  # its first dimension
    elements: Integers


@dataclass(frozen=True, eq=False)
class InputShapes(Instants):
    """Calls to models. Quick ones are left out until the shapes have been seen to vary."""

    shape: Integers  # the same for calls that gave one module the same size of tensor


@dataclass(frozen=True, eq=False)
class Collections(Intervals):
    """Pauses of the garbage collector, which stop every thread."""

    generation: Codes
    forced: Flags
    stack: Integers


@dataclass(frozen=True)
class Recompile:
    time: float
    function: str
    guard: str


@dataclass(frozen=True, eq=False)
class UserSpans(Intervals):
    """The longer spans of `unstall.span`."""

    process: Integers
    thread: Integers
    name: Integers  # in `Timeline.span_names`


@dataclass(frozen=True, eq=False)
class HookTimes(Instants):
    took: Floats  # in unstall's hooks, during the one step that ended at `time`


@dataclass(frozen=True, eq=False)
class Totals:
    """Of a loop, or of a part of it that the cap on disk left no detail of."""

    seconds: float = 0.0
    steps: int = 0
    eval_steps: int = 0
    updates: int = 0
    batches: int = 0
    host_time: Floats = field(default_factory=lambda: np.zeros(len(Category)))
    lost: Floats = field(default_factory=lambda: np.zeros(len(Category)))

    def __add__(self, other: Totals) -> Totals:
        return Totals(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    def __sub__(self, other: Totals) -> Totals:
        return Totals(**{name: value - vars(other)[name] for name, value in vars(self).items()})


@dataclass(frozen=True, eq=False)
class Timeline:
    """One training thread, with its devices, loaders and workers. Instants are seconds on its host's clock.

    Only `spans` is required, so a test or a source gives just what it knows.
    """

    spans: HostSpans
    processes: Sequence[Process] = (Process(),)
    thread: int = 0
    placement: Placement = field(default_factory=lambda: Placement(0, 1))
    data_parallel_group: int | None = None  # ranks with the same number hold the same part of the model
    ddp: DdpSettings | None = None  # None if it has no such model, or that is unknown
    host: Host = field(default_factory=Host)

    steps: StepStarts = field(default_factory=StepStarts.of)
    marked_steps: Instants = field(default_factory=Instants.of)  # by `unstall.step()`
    profiled_steps: Instants = field(default_factory=Instants.of)  # an instant in each that we slowed on request
    inference_calls: InferenceCalls = field(default_factory=InferenceCalls.of)
    inputs: ModelInputs = field(default_factory=ModelInputs.of)
    shapes: InputShapes = field(default_factory=InputShapes.of)
    anomaly_detection: Stack | None = None  # if it was on, the lines that turned it on
    collections: Collections = field(default_factory=Collections.of)
    recompiles: Sequence[Recompile] = ()

    device_info: DeviceInfo = CPU
    devices: Sequence[Device] = ()  # none on the CPU, where the thread's own spans are the model's work
    memory: MemoryReadings = field(default_factory=MemoryReadings.of)
    loaders: Sequence[LoaderTimeline] = ()
    layers: LayerTimeline = field(default_factory=LayerTimeline)
    traced: Traced | None = None  # if its source is a profiler trace

    stacks: Sequence[Stack] = ((),)
    samples: StackSamples = field(default_factory=StackSamples.of)
    call_sites: CallSites = field(default_factory=CallSites.of)
    cpu: CpuTotals = field(default_factory=CpuTotals.of)
    reads: ReadTotals = field(default_factory=ReadTotals.of)
    blocked: BlockedSamples = field(default_factory=BlockedSamples.of)
    blockers: Sequence[Blocker] = ()
    user_spans: UserSpans = field(default_factory=UserSpans.of)
    span_names: Sequence[str] = ()
    hook_times: HookTimes = field(default_factory=HookTimes.of)

    # What is missing.
    unknown: frozenset[Data] = frozenset()
    gaps: Intervals = field(default_factory=Intervals.of)  # in which records were dropped
    known_from: float = -math.inf  # the records before this were let go
    steps_before: int = 0
    earlier: Totals | None = None  # of the loop before `known_from`
    totals: Totals | None = None  # of what follows the last span
    steps_of_other_threads: Sequence[int] = ()  # for each that trained too

    @property
    def process(self) -> Process:
        return self.processes[MAIN]

    @property
    def has_queue_samples(self) -> bool:
        """Whether the idle time inside the model's phases was measured while the job ran."""
        return any(len(device.samples) for device in self.devices)

    def since(self, instant: float) -> Timeline:
        """As if the thread had not stepped or loaded before."""
        return dataclasses.replace(
            self,
            spans=self.spans[self.spans.start >= instant],
            steps=self.steps[self.steps.time >= instant],
            marked_steps=self.marked_steps[self.marked_steps.time >= instant],
            loaders=[
                dataclasses.replace(each, next_calls=each.next_calls[each.next_calls.start >= instant])
                for each in self.loaders
            ],
        )


@dataclass(frozen=True, eq=False)
class Part:
    """What can be read without the rest of a source, such as one host's files."""

    processes: Sequence[Process]
    timelines: Sequence[Callable[[], Timeline]]  # each is built on request, as they need not all fit in memory
    damage: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Source:
    """Each part can be read in any process, and gives the same every time."""

    name: str
    parts: Sequence[Callable[[], Part]]
    size: int = 0  # bytes
    most_in_detail: int | None = None  # where fewer ranks than usual fit in memory together
    traces: Callable[[], Source] | None = None  # opens the first that `--trace` wrote for each rank

    @classmethod
    def of(cls, *timelines: Timeline, name: str = "") -> Source:
        processes = [process for timeline in timelines for process in timeline.processes]
        part = Part(processes, [functools.partial(timelines.__getitem__, n) for n in range(len(timelines))])
        return cls(name, [lambda: part])

    def with_each(self, change: Callable[[Timeline], Timeline]) -> Source:
        """Each timeline is changed as it is built."""

        def timeline(build: Callable[[], Timeline]) -> Timeline:
            return change(build())

        def part(read: Callable[[], Part]) -> Part:
            found = read()
            return dataclasses.replace(found, timelines=[functools.partial(timeline, each) for each in found.timelines])

        return dataclasses.replace(self, parts=[functools.partial(part, each) for each in self.parts])
