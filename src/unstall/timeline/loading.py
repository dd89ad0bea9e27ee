"""What a loader did: its epochs, the calls into it, and the batches that were fetched for it.

Each table is in order of `start`. An `epoch` column is a row of `epochs`, and a `process` column indexes
`Timeline.processes`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unstall.timeline.facts import LoaderSettings
from unstall.timeline.stacks import Stack
from unstall.timeline.table import Codes, Flags, Floats, Integers, Intervals, Table


@dataclass(frozen=True, eq=False)
class IterCalls(Intervals):
    """Each iter(loader) begins an epoch."""

    thread: Integers
    generation: Integers  # the number of epochs that its workers had served before
    workers: Integers
    sampler: Floats  # seconds in the sampler
    stack: Integers


@dataclass(frozen=True, eq=False)
class NextCalls(Intervals):
    """Each took the `seq`-th batch that `worker` fetched in this epoch. With no workers, `worker` is -1."""

    epoch: Integers
    thread: Integers
    outcome: Codes  # Outcome
    nested: Flags  # inside a call into another loader
    worker: Integers
    seq: Integers
    batch: Integers  # its row of `batches`
    cpu: Floats
    sampler: Floats
    receive: Floats  # seconds taking the batch over from its worker


@dataclass(frozen=True, eq=False)
class TeardownCalls(Intervals):
    """The end of an epoch's workers."""

    epoch: Integers
    thread: Integers


@dataclass(frozen=True, eq=False)
class Workers(Table):
    """One row for each worker in each epoch."""

    epoch: Integers
    index: Integers
    process: Integers
    is_new: Flags
    opening: Floats  # when it began to make its dataset ready
    ready: Floats
    cpu: Floats  # its thread's totals by then
    run_queue: Floats


@dataclass(frozen=True, eq=False)
class Batches(Intervals):
    """Every fetch: also those that ended a stream, and those whose batch was never taken."""

    epoch: Integers
    worker: Integers
    process: Integers
    in_process: Flags
    seq: Integers
    outcome: Codes
    # Seconds of the fetch.
    cpu: Floats
    run_queue: Floats  # waiting for a core
    blocked: Floats
    helper_cpu: Floats  # of the process's other threads
    program_cpu: Floats  # of programs that it ran; as far as it waited for them, that is in `cpu` and not `blocked`
    collate: Floats
    first: Floats  # its first sample
    tail: Floats  # the call in which an iterable dataset ended
    slowest: Floats  # its slowest sample
    slowest_index: Integers
    # What the batch holds.
    samples: Integers
    tensors: Integers
    nbytes: Integers
    tokens: Integers
    positions: Integers  # tokens and padding
    needed: Integers  # the positions if it were padded only to its longest sequence; unknown if it has no padding
    fingerprint: Integers  # of an epoch's first few batches, else 0
    # A worker pickles it for the training process.
    sent: Floats  # when that was done
    send: Floats
    send_cpu: Floats


@dataclass(frozen=True, eq=False)
class Tags(Table):
    """What `unstall.tag` said of a batch."""

    batch: Integers
    name: Integers  # in `tag_names`
    count: Floats


@dataclass(frozen=True, eq=False)
class LoaderTimeline:
    settings: LoaderSettings
    epochs: IterCalls
    next_calls: NextCalls
    created_at: Stack = ()
    teardowns: TeardownCalls = field(default_factory=TeardownCalls.of)
    workers: Workers = field(default_factory=Workers.of)
    batches: Batches = field(default_factory=Batches.of)
    tags: Tags = field(default_factory=Tags.of)
    tag_names: Sequence[str] = ()
    slow_files: Mapping[int, str] = field(default_factory=dict)  # the names of a few slow samples' files, by index
