"""The fixed-size rows of a recording, declared once for the writer and the reader."""

from __future__ import annotations

import struct

from unstall.timeline.codes import Activity

# Instants (of the host's monotonic clock) and durations are written as nanoseconds and read as seconds.
# A duration that could not be measured is NaN; a count that could not be is UNKNOWN.
INSTANT = "instant"
DURATION = "duration"
TOTAL = "total"  # a duration since the process or host started, too long for single precision
STRUCT_CODES = {INSTANT: "q", DURATION: "f", TOTAL: "d"}


class Table:
    def __init__(self, kind: int, /, **columns: str) -> None:
        self.kind = kind
        self.columns = columns
        layout = struct.Struct("<" + "".join(STRUCT_CODES.get(code, code) for code in columns.values()))
        self.pack = layout.pack
        self.unpack_all = layout.iter_unpack
        self.row_size = layout.size
        TABLES[kind] = self


TABLES: dict[int, Table] = {}

STEPS = Table(16, time=INSTANT, evaluating="?")
# The caller of the first in each series of steps that are not expected to train.
INFERENCE_CALLS = Table(60, time=INSTANT, stack="I", in_eval_mode="?")
# One iter(loader). `generation` counts the epochs that its workers served before.
EPOCHS = Table(
    17, id="I", loader="I", start=INSTANT, end=INSTANT, generation="I", workers="H", sampler=DURATION, stack="I"
)
EPOCH_WORKERS = Table(18, epoch="I", index="H", pid="I")
TEARDOWNS = Table(19, epoch="I", start=INSTANT, end=INSTANT)
# One next(iterator). It took the `seq`-th batch that `worker` made in this epoch; worker is UNKNOWN if there is none.
NEXT_CALLS = Table(
    20,
    epoch="I",
    start=INSTANT,
    end=INSTANT,
    outcome="B",
    nested="?",
    worker="h",
    seq="I",
    cpu=DURATION,
    sampler=DURATION,
    receive=DURATION,
)
# One fetch. In a worker, `generation` is as in EPOCHS; in the training process, it is the epoch's id.
BATCHES = Table(
    21,
    in_process="?",
    generation="I",
    seq="I",
    start=INSTANT,
    end=INSTANT,
    outcome="B",
    collate=DURATION,
    cpu=DURATION,
    helper_cpu=DURATION,  # of the process's other threads
    run_queue=DURATION,
    first=DURATION,  # the first sample
    tail=DURATION,  # the call in which an iterable dataset ended
    slowest=DURATION,
    slowest_index="q",
    samples="I",
    tensors="I",
    nbytes="q",
    tokens="i",
    positions="i",  # tokens and padding
    fingerprint="I",  # of an epoch's first few batches, else 0
)
# A worker making its dataset ready for an epoch. The totals are the thread's, at the end.
FETCHERS = Table(22, generation="I", start=INSTANT, end=INSTANT, cpu=TOTAL, run_queue=TOTAL)
# A worker pickling a batch for the training process.
SENDS = Table(23, generation="I", seq="I", start=INSTANT, end=INSTANT, cpu=DURATION)
# `weight` is the time that the sample stands for.
SAMPLES = Table(24, time=INSTANT, weight=DURATION, stack="I", state="B", stage="B")
COLLECTIONS = Table(25, start=INSTANT, end=INSTANT, generation="B", forced="?", stack="I")
# The caller of a rare activity.
CALLS = Table(26, time=INSTANT, activity="B", stack="I")
# The device finished at `done` all the work that the host had queued by `queued`.
DEVICE_PROGRESS = Table(27, queued=INSTANT, done=INSTANT)
# The same for a thread's other devices. `device` is the number of a Device note.
FURTHER_PROGRESS = Table(80, device="B", queued=INSTANT, done=INSTANT)
# `busy` has a bit for each device that had work on a stream that the job computes on.
QUEUE_SAMPLES = Table(81, time=INSTANT, busy="H")
# An operator that waited for the device, from the sample that found it until about its end.
HIDDEN_SYNCS = Table(82, start=INSTANT, end=INSTANT, stack="I")
# The process's own account of itself. The thread is the one that trains or fetches.
USAGE = Table(28, time=INSTANT, cpu=TOTAL, thread_cpu=TOTAL, run_queue=TOTAL, own_cpu=TOTAL)
# From the monitor. `busy` covers the cores that the job may use; byte counts are totals since boot.
HOST = Table(
    29,
    time=INSTANT,
    busy=TOTAL,
    throttled=TOTAL,
    memory_free="q",
    shm_free="q",
    disk_read="q",
    network_read="q",
)
# `anonymous` memory is cheap to read but counts pages shared since a fork; `private` does not, and is read rarely.
PROCESSES = Table(
    30, time=INSTANT, pid="I", cpu=TOTAL, anonymous="q", private="q", read="q", disk_read="q", threads="I"
)
# `unstall.tag` while a batch was made; the first three columns are those of its row in BATCHES.
TAGS = Table(31, in_process="?", generation="I", seq="I", name="I", count="f")
# `unstall.tag` after the loop took a batch; the first three columns are those of its row in NEXT_CALLS.
NEXT_TAGS = Table(32, epoch="I", worker="h", seq="I", name="I", count="f")
MARKED_STEPS = Table(33, time=INSTANT)
# The totals of `unstall.span` and `unstall.count` so far, whenever they have changed, and the longer spans one by one.
SPAN_TOTALS = Table(34, time=INSTANT, name="I", calls="q", total=TOTAL, own=TOTAL)
COUNTS = Table(35, time=INSTANT, name="I", total="d")
SPANS = Table(36, name="I", start=INSTANT, end=INSTANT)
# The host waiting for the device to catch up, and the host copying to it; both hold their caller.
SYNCS = Table(37, start=INSTANT, end=INSTANT, stack="I")
TRANSFERS = Table(
    38, start=INSTANT, end=INSTANT, stack="I", nbytes="q", pinned="?", non_blocking="?", on_model_stream="?"
)
# Of the device's allocator; with none, `in_use` is the process's resident memory.
MEMORY = Table(39, time=INSTANT, moment="B", in_use="q", reserved="q", peak="q")
# From the monitor. `utilization` is in percent.
GPUS = Table(40, time=INSTANT, gpu="H", utilization="b", memory="q")
# An instant in each step that was slowed by `--trace` or `--layers`.
PROFILED_STEPS = Table(41, time=INSTANT)
# For `--layers`. A step's calls are in the order they began, and `parent` is a place among them; times are their own.
LAYER_CALLS = Table(42, step="I", layer="I", parent="i", forward=DURATION, backward=DURATION, nbytes="q")
LAYER_STEPS = Table(
    43, step="I", time=INSTANT, calls="I", trained="?", outside_forward=DURATION, outside_backward=DURATION
)
# `probe` is a place in PROBE_NAMES.
LAYER_PROBES = Table(44, step="I", probe="B", forward=DURATION, backward=DURATION)
# What a sample found a fetch blocked on: the number of a Blocker note.
BLOCKED_ON = Table(45, time=INSTANT, blocker="H")
# The process's totals. `read` leaves out imports and our own threads. `opens` are those of data files by its fetching
# thread, from when counting began.
READS = Table(46, time=INSTANT, read="q", disk_read="q", opens="q")
# The time in our own hooks during the one step that ended at `time`.
HOOK_TIMES = Table(47, time=INSTANT, took=DURATION)
# Only read: past the cap, format 1 kept a thread's totals from its last mark `until` the end of its loop so far.
# Time is added up in a slot for each activity, and one for the collector's pauses.
PAUSED, FOLDED_SLOTS = Activity.COUNT, Activity.COUNT + 1
FOLDED_COUNTS = ("steps", "eval_steps", "marked_steps", "updates", "pulls")
FOLDED = Table(
    48,
    until=INSTANT,
    **dict.fromkeys(FOLDED_COUNTS, "q"),
    **{f"{name}_{slot}": TOTAL for name in ("spent", "lost") for slot in range(FOLDED_SLOTS)},
)
# From the monitor: the time for which a virtual machine's host ran something else on the cores that the job may use.
STOLEN = Table(49, time=INSTANT, stolen=TOTAL)
# The first tensor that a model was given, in a step that no loader fed: its first dimension, and all its elements.
INPUTS = Table(50, time=INSTANT, rows="q", elements="q")
# A call to a model. Calls with one `shape` had the same module, gradient mode and size of their first tensor.
SHAPES = Table(56, time=INSTANT, shape="H")
# Of a fetch that ran other programs: their CPU time. The first three columns are those of its row in BATCHES.
PROGRAMS = Table(70, in_process="?", generation="I", seq="I", cpu=DURATION)
# Of a batch with padding: the positions that it would have if it were padded only to its longest sequence.
PADDING = Table(71, in_process="?", generation="I", seq="I", needed="i")
