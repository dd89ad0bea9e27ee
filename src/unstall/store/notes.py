"""The rare, variable-size records of a recording. Each is one line of JSON: a fact's tag and its fields.

The facts that are declared here refer to a file's clock or to its other records, so a source translates them.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from unstall.timeline import facts
from unstall.timeline.facts import Fact

# A process refers to no more than its latest stacks without writing them again, so a summary keeps that many.
STACKS_REMEMBERED = 4096


@dataclass(frozen=True)
class Process(Fact):
    """The first note of every file."""

    host: str
    pid: int
    parent: int
    unix_time: float  # at the file's origin
    python: str = ""
    torch: str | None = None


@dataclass(frozen=True)
class Exit(Fact):
    code: int  # negative for a signal
    time: int
    ended: list[str] = field(default_factory=list)  # the programs that a limit had to end


@dataclass(frozen=True)
class Crash(Fact):
    """An exception ended the script."""

    error: str  # its class
    stack: int
    message: str = ""  # one line of it, masked
    unix_time: float = 0.0


@dataclass(frozen=True)
class Command(Fact):
    """What a process of the job that the monitor saw is running."""

    pid: int
    name: str


@dataclass(frozen=True)
class Worker(Fact):
    """This process is a loader's worker."""


@dataclass(frozen=True)
class DataParallelGroup(Fact):
    """Ranks with the same number hold the same part of the model, so each should train on other data."""

    number: int


@dataclass(frozen=True)
class Standing(Fact):
    """The process has not got on `since`. It is written again each time that the wait doubles.

    One whose `time` is its `since` says that a stalled process has gone on.
    """

    time: int
    since: int
    is_stalled: bool  # for much longer than this job is used to
    activity: int
    stage: int
    stack: int
    blocked_on: str | None
    other_threads: list[int]  # their stacks


@dataclass(frozen=True)
class SlowSample(Fact):
    """The file of a batch's slowest sample. The first three fields are those of its row in BATCHES."""

    in_process: bool
    generation: int
    seq: int
    name: str


@dataclass(frozen=True)
class Affinity(Fact):
    cores: list[int]


@dataclass(frozen=True)
class NoGpus(Fact):
    reason: str


@dataclass(frozen=True)
class Unmatched(Fact):
    """Options that named no module."""

    options: list[str]


@dataclass(frozen=True)
class TraceYielded(Fact):
    """The job has a profiler of its own."""


@dataclass(frozen=True)
class Name(Fact):
    """Of a span, count or tag."""

    id: int
    text: str


@dataclass(frozen=True)
class Frame(Fact):
    id: int
    file: str
    line: int
    function: str
    is_users: bool
    source: str = ""
    owner: str = ""  # the class, of a library's method through which an object is called


@dataclass(frozen=True)
class Stack(Fact):
    id: int  # 0 stands for no stack
    frames: list[int]  # innermost first


@dataclass(frozen=True)
class Recompile(Fact):
    time: int
    function: str
    guard: str


@dataclass(frozen=True)
class AnomalyDetection(Fact):
    """Autograd's was on during training."""

    stack: int  # that turned it on


@dataclass(frozen=True)
class Stopped(Fact):
    """The job was ended early, as asked."""

    reason: str


@dataclass(frozen=True)
class Gap(Fact):
    """Records were dropped because the disk did not take them."""

    start: int
    end: int
    records: int


@dataclass(frozen=True)
class EarlierLoop(Fact):
    """In a summary: a thread's totals from the start of its loop until `known_from`. Times are seconds."""

    thread: int
    known_from: float
    seconds: float
    steps: int
    eval_steps: int
    updates: int
    batches: int
    host_time: dict[str, float]  # by category, as is `lost`
    lost: dict[str, float]


@dataclass(frozen=True)
class EarlierFetches(Fact):
    """In a summary: those of which it keeps no row."""

    count: int


# The tags are on users' disks: a class may be renamed, but its tag and its fields may not.
KINDS: dict[str, type[Fact]] = {
    "Process": Process,
    "Launch": facts.Launch,
    "Exit": Exit,
    "Crash": Crash,
    "Machine": facts.Machine,
    "Command": Command,
    "Worker": Worker,
    "Rank": facts.Placement,
    "DataParallelGroup": DataParallelGroup,
    "DdpSettings": facts.DdpSettings,
    "Environment": facts.Environment,
    "Blocker": facts.Blocker,
    "ReadsFrom": facts.ReadsFrom,
    "Standing": Standing,
    "Affinity": Affinity,
    "Device": facts.DeviceInfo,
    "Gpu": facts.Gpu,
    "NoGpus": NoGpus,
    "Asked": facts.Asked,
    "Layer": facts.Layer,
    "Graph": facts.Graph,
    "Unmatched": Unmatched,
    "Trace": facts.Trace,
    "Operator": facts.Operator,
    "TraceYielded": TraceYielded,
    "Loader": facts.LoaderSettings,
    "SlowSample": SlowSample,
    "Name": Name,
    "Frame": Frame,
    "Stack": Stack,
    "Recompile": Recompile,
    "AnomalyDetection": AnomalyDetection,
    "Switched": facts.Switched,
    "Stopped": Stopped,
    "Gap": Gap,
    "Problem": facts.Problem,
    "EarlierLoop": EarlierLoop,
    "EarlierFetches": EarlierFetches,
}
TAGS = {kind: tag for tag, kind in KINDS.items()}


def encode(fact: Fact) -> bytes:
    return json.dumps([TAGS[type(fact)], vars(fact)], separators=(",", ":")).encode() + b"\n"
