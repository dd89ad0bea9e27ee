"""The rare, variable-size records of a recording. Each is one line of JSON: its class's name and its fields."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

Setting = int | bool | None


class Note:
    def encode(self) -> bytes:
        return json.dumps([type(self).__name__, vars(self)], separators=(",", ":")).encode() + b"\n"


@dataclass(frozen=True)
class Process(Note):
    """The first note of every file."""

    host: str
    pid: int
    parent: int
    unix_time: float  # at the file's origin
    python: str = ""
    torch: str | None = None


@dataclass(frozen=True)
class Launch(Note):
    command: list[str]
    settings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Exit(Note):
    code: int  # negative for a signal
    time: int
    ended: list[str] = field(default_factory=list)  # the programs that a limit had to end


@dataclass(frozen=True)
class Crash(Note):
    """An exception ended the script."""

    error: str  # its class
    stack: int
    message: str = ""  # one line of it, masked
    unix_time: float = 0.0


@dataclass(frozen=True)
class Machine(Note):
    cores: int
    affinity: list[int] | None  # the cores that the job was given
    quota: float | None  # in cores; None if there is none
    memory_limit: int
    shm_size: int | None
    bytecode_s: float  # the time of one turn of an empty Python loop
    shared_byte_s: float | None  # the time to write one byte of fresh shared memory


@dataclass(frozen=True)
class Command(Note):
    """What a process of the job that the monitor saw is running."""

    pid: int
    name: str


@dataclass(frozen=True)
class Worker(Note):
    """This process is a loader's worker."""


@dataclass(frozen=True)
class Rank(Note):
    rank: int
    world_size: int
    attempt: int = 0  # higher after each restart or requeue
    in_group: bool = False  # a process group ties it to the other ranks


@dataclass(frozen=True)
class DataParallelGroup(Note):
    """Ranks with the same number hold the same part of the model, so each should train on other data."""

    number: int


@dataclass(frozen=True)
class Environment(Note):
    launcher: str | None
    variables: dict[str, str]  # only those on the allow-list
    torch_threads: int | None


@dataclass(frozen=True)
class Blocker(Note):
    """What a thread can be blocked on. They are numbered from 0 in the order that they are written."""

    kind: str  # disk, network, fuse, socket, pipe, mapped, process, lock or sleep
    mount: str = ""


@dataclass(frozen=True)
class ReadsFrom(Note):
    """The kernel adds up all that a process reads. This says what its fetches were found to read from."""

    files: bool
    streams: bool  # pipes, other programs, or sockets read in a way that the kernel counts


@dataclass(frozen=True)
class Standing(Note):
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
class Affinity(Note):
    cores: list[int]


@dataclass(frozen=True)
class Device(Note):
    name: str
    index: int | None = None  # as the job numbers them
    model: str | None = None
    uuid: str | None = None
    memory: int | None = None
    is_timed: bool = True  # False for a device whose progress unstall cannot follow


@dataclass(frozen=True)
class Gpu(Note):
    """One that the monitor samples."""

    id: int
    uuid: str
    model: str


@dataclass(frozen=True)
class NoGpus(Note):
    reason: str


@dataclass(frozen=True)
class Asked(Note):
    """What was to be recorded beyond the default."""

    trace_from: int | None = None  # the first step
    layers: bool = False


@dataclass(frozen=True)
class Layer(Note):
    id: int
    root: int  # the same for the modules of one model
    path: str  # within it
    type: str
    settings: str
    parameter_bytes: int
    shapes: list[list[int]]
    compiled: bool


@dataclass(frozen=True)
class Graph(Note):
    """The dataflow of one probed step: in each list, an entry for each node. The first node is the input."""

    step: int
    calls: list[int]  # the call that the node is, or that its operation is in; -1 for none
    operations: list[str | None]  # None for a module
    activations: list[list[int]]  # bytes
    parameter_bytes: list[int]
    inputs: list[list[int]]


@dataclass(frozen=True)
class Unmatched(Note):
    """Options that named no module."""

    options: list[str]


@dataclass(frozen=True)
class Trace(Note):
    file: str  # within the run's folder
    cycle: int
    steps: int


@dataclass(frozen=True)
class Operator(Note):
    """Among the costliest of one trace. The times leave out those of operators that it calls."""

    name: str
    calls: int
    host_s: float
    device_s: float
    is_kernel: bool


@dataclass(frozen=True)
class TraceYielded(Note):
    """The job has a profiler of its own."""


@dataclass(frozen=True)
class Loader(Note):
    id: int
    dataset: str
    stack: int = 0  # where it was created
    iterable: bool = False
    batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int | None = None
    persistent_workers: bool = False
    in_order: bool | None = True  # None if this torch has no such setting
    pin_memory: bool = False
    start_method: str | None = None
    default_collate: bool = True
    sampler: str | None = None
    dataset_has_set_epoch: bool = False
    shards_itself: bool = False
    overrides: dict[str, Setting] = field(default_factory=dict)
    is_rebuilt: bool = False  # its lines made it anew after it had been used
    is_dataloader: bool = True  # False for an iterable given to `unstall.batches`, which has none of the settings
    library: str | None = None  # the package that streams its data: streaming, datasets, webdataset, litdata or ray
    library_facts: dict[str, Setting] = field(default_factory=dict)  # in that package's terms
    accelerate: str | None = None  # how Accelerate deals an iterable out to several ranks: "dispatch" or "shard"
    # What `unstall.obstacles` decides by. Each text names the attribute or function that was found.
    is_inspected: bool | None = None  # False if that failed; None if it was not tried, and the rest is unknown
    shuffles: bool = False
    has_worker_init: bool = False
    is_resumable: bool = False
    own_generator: str | None = None
    own_state: str | None = None
    uses_device: str | None = None
    uses_worker_seed: str | None = None
    changed_in_epochs: str | None = None  # by the job, from one epoch to the next
    changed_in_steps: str | None = None


@dataclass(frozen=True)
class Name(Note):
    """Of a span, count or tag."""

    id: int
    text: str


@dataclass(frozen=True)
class Frame(Note):
    id: int
    file: str
    line: int
    function: str
    is_users: bool
    source: str = ""


@dataclass(frozen=True)
class Stack(Note):
    id: int  # 0 stands for no stack
    frames: list[int]  # innermost first


@dataclass(frozen=True)
class Recompile(Note):
    time: int
    function: str
    guard: str


@dataclass(frozen=True)
class Stopped(Note):
    """The job was ended early, as asked."""

    reason: str


@dataclass(frozen=True)
class Gap(Note):
    """Records were dropped because the disk did not take them."""

    start: int
    end: int
    records: int


@dataclass(frozen=True)
class Problem(Note):
    probe: str
    message: str
