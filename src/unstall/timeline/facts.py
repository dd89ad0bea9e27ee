"""What is true of a job, a process or a loader as a whole. Runs store these by their fields' names."""

from __future__ import annotations

from dataclasses import dataclass, field

Setting = int | bool | None


class Fact:
    """A frozen dataclass whose fields are numbers, text, or lists and dictionaries of those."""


@dataclass(frozen=True)
class Launch(Fact):
    command: list[str]
    settings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Machine(Fact):
    cores: int
    affinity: list[int] | None  # the cores that the job was given
    quota: float | None  # in cores; None if there is none
    memory_limit: int
    shm_size: int | None
    bytecode_s: float  # the time of one turn of an empty Python loop
    shared_byte_s: float | None  # the time to write one byte of fresh shared memory


@dataclass(frozen=True)
class Placement(Fact):
    rank: int
    world_size: int
    attempt: int = 0  # higher after each restart or requeue
    in_group: bool = False  # a process group ties it to the other ranks


@dataclass(frozen=True)
class DdpSettings(Fact):
    """Of a model in DistributedDataParallel."""

    backend: str
    gradient_bytes: int
    finds_unused: bool  # it searches each step's graph for unused parameters
    has_hook: bool  # for communication, such as one that compresses gradients


@dataclass(frozen=True)
class Environment(Fact):
    launcher: str | None
    variables: dict[str, str]  # only those on the allow-list
    torch_threads: int | None


@dataclass(frozen=True)
class Blocker(Fact):
    """What a thread can be blocked on. They are numbered from 0 in the order that they are written."""

    kind: str  # disk, network, fuse, socket, pipe, mapped, process, lock or sleep
    mount: str = ""


@dataclass(frozen=True)
class ReadsFrom(Fact):
    """The kernel adds up all that a process reads. This says what its fetches were found to read from."""

    files: bool
    streams: bool  # pipes, other programs, or sockets read in a way that the kernel counts


@dataclass(frozen=True)
class DeviceInfo(Fact):
    name: str
    index: int | None = None  # as the job numbers them
    model: str | None = None
    uuid: str | None = None
    memory: int | None = None
    is_timed: bool = True  # False for a device whose progress unstall cannot follow
    number: int = 0  # among those of its thread


@dataclass(frozen=True)
class Gpu(Fact):
    """One that the monitor samples."""

    id: int
    uuid: str
    model: str


@dataclass(frozen=True)
class Asked(Fact):
    """What was to be recorded beyond the default."""

    trace_from: int | None = None  # the first step
    layers: bool = False


@dataclass(frozen=True)
class Layer(Fact):
    id: int
    root: int  # the same for the modules of one model
    path: str  # within it
    type: str
    settings: str
    parameter_bytes: int
    shapes: list[list[int]]
    compiled: bool


@dataclass(frozen=True)
class Graph(Fact):
    """The dataflow of one probed step: in each list, an entry for each node. The first node is the input."""

    step: int
    calls: list[int]  # the call that the node is, or that its operation is in; -1 for none
    operations: list[str | None]  # None for a module
    activations: list[list[int]]  # bytes
    parameter_bytes: list[int]
    inputs: list[list[int]]


@dataclass(frozen=True)
class Trace(Fact):
    file: str  # within the run's folder
    cycle: int
    steps: int


@dataclass(frozen=True)
class Operator(Fact):
    """Among the costliest of one trace. The times leave out those of operators that it calls."""

    name: str
    calls: int
    host_s: float
    device_s: float
    is_kernel: bool


@dataclass(frozen=True)
class LoaderSettings(Fact):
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
class Switched(Fact):
    """A setting of the whole job took effect. The lists hold the user's lines that it acted under, innermost first."""

    name: str
    files: list[str]
    lines: list[int]
    library: str = ""  # the package that made the call, if that is neither the user's code nor torch


@dataclass(frozen=True)
class Problem(Fact):
    probe: str
    message: str
