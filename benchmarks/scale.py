"""The time and memory that reporting takes, on generated recordings, at full size and at a tenth.

python benchmarks/scale.py [steps|ranks|workers|device]...
"""

import concurrent.futures
import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.decoding import row_type
from unstall.timeline import facts
from unstall.timeline.codes import Activity, Stage, ThreadState

# At full size and at a tenth; and the seconds and bytes that a report may take, where there is a target.
SIZES = {
    "steps": ({"steps": 1_000_000}, {"steps": 100_000}, (5, 1e9)),
    "ranks": ({"ranks": 1024, "steps": 10_000}, {"ranks": 102, "steps": 10_000}, (40, 0.8e9)),
    "workers": ({"steps": 250_000, "epochs": 5000}, {"steps": 25_000, "epochs": 500}, None),
    "device": ({"steps": 1_000_000, "on_device": True}, {"steps": 100_000, "on_device": True}, None),
}
ABOUT = 1.25
MS = 1e6
STEPS_A_FLUSH, RANKS_A_HOST, WORKERS = 25, 8, 2
# A step of 20 ms, a quarter of it spent waiting for workers: each activity, its time, and the time after it.
STEP = [
    (Activity.NEXT, 5.0, 0.1),
    (Activity.GRADIENTS, 0.1, 0.1),
    (Activity.FORWARD, 5.0, 0.1),
    (Activity.LOSS, 0.2, 0.1),
    (Activity.BACKWARD, 8.0, 0.1),
    (Activity.UPDATE, 1.0, 0.2),
]


def rows(table, count, **columns):
    result = np.zeros(count, row_type(table))
    for name, values in columns.items():
        result[name] = values
    return table.kind, result


def write(folder, host, pid, origin, own_notes, parts, flushes):
    """Spreads each table over the flushes, as a real file does."""
    lines = [notes.Process(host, pid, 1, 0.0), notes.Frame(1, "data.py", 9, "read", True), notes.Stack(2, [1])]
    blocks = [
        fmt.file_header(origin),
        fmt.block(fmt.NOTES, 0, b"".join(notes.encode(each) for each in lines + own_notes)),
    ]
    for flush in range(flushes):
        for kind, array in parts:
            if len(part := array[len(array) * flush // flushes : len(array) * (flush + 1) // flushes]):
                blocks.append(fmt.block(kind, 1, part.tobytes()))
    (folder / f"{host}-{pid}{fmt.SUFFIX}").write_bytes(b"".join([*blocks, fmt.block(fmt.END, 0, b"")]))


def generate(folder, ranks, steps, epochs=1, on_device=False):
    """Each epoch has new workers. A device runs a little behind, and the host waits for it after each update."""
    flushes, (epoch, number) = steps // STEPS_A_FLUSH, np.divmod(np.arange(steps), steps // epochs)
    for rank_id in range(ranks):
        lengths = np.tile(np.ravel([phase[1:] for phase in STEP]), steps) * MS
        lengths *= np.random.default_rng(rank_id).uniform(0.9, 1.1, len(lengths))
        times = (1000 * MS + np.cumsum(lengths) - lengths).astype(np.int64)
        codes = np.tile(np.ravel([(fmt.BEGINS | phase[0], Activity.OTHER) for phase in STEP]), steps)
        asked, got, forward = (times[place :: 2 * len(STEP)] for place in (0, 1, 4))
        host, pid, ticks = f"host{rank_id // RANKS_A_HOST}", 1000 + 10 * rank_id, asked[::STEPS_A_FLUSH]
        usage = rows(tables.USAGE, len(ticks), time=ticks, cpu=ticks / 2, thread_cpu=ticks / 2)
        pulled = {"start": asked + 1, "end": got - 1, "worker": number % WORKERS, "seq": number // WORKERS}
        begins, pids = asked[number == 0], pid + 1 + np.arange(epochs * WORKERS).reshape(epochs, WORKERS)
        of_epoch, index = np.divmod(np.arange(pids.size), WORKERS)
        own_notes = [facts.LoaderSettings(0, "Rows", batch_size=32, num_workers=WORKERS, prefetch_factor=2)]
        own_notes += [facts.Placement(rank_id, ranks), *[facts.DeviceInfo("cuda")] * on_device]
        marks = times << fmt.MARK_SHIFT | codes
        rank = [
            (fmt.MARKS, with_syncs(marks) if on_device else marks),
            rows(tables.STEPS, steps, time=forward - 1),
            rows(tables.EPOCHS, epochs, id=range(epochs), start=begins - 2, end=begins - 1, workers=WORKERS),
            rows(tables.EPOCH_WORKERS, pids.size, epoch=of_epoch, index=index, pid=pids.ravel()),
            rows(tables.NEXT_CALLS, steps, epoch=epoch, cpu=0.2 * MS, **pulled),
            rows(tables.SAMPLES, steps // 2, time=asked[::2] + MS, weight=10 * MS, stack=2, state=ThreadState.BLOCKED),
            usage,
            *(device_rows(times) if on_device else ()),
        ]
        write(folder, host, pid, 0, own_notes, rank, flushes)
        for begin, its_pids, its_got, its_usage in zip(
            begins, pids.tolist(), np.split(got, epochs), np.split(usage[1], epochs), strict=True
        ):
            for worker, worker_pid in enumerate(its_pids):
                parts = [*worker_rows(begin, its_got[worker::WORKERS]), (tables.USAGE.kind, its_usage)]
                write(folder, host, worker_pid, int(begin - 1), [notes.Worker()], parts, flushes // epochs)


def worker_rows(begin, got):
    end = got - int(0.3 * MS)
    start, count = np.append(begin, end[:-1]), len(end)
    made = {"seq": np.arange(count), "samples": 32, "tensors": 2, "nbytes": 4096, "tokens": -1, "positions": -1}
    sampled = (start[:, None] + (end - start)[:, None] * [0.1, 0.4, 0.6, 0.9]).ravel()
    return [
        rows(tables.FETCHERS, 1, start=begin - 1, end=begin),
        rows(tables.BATCHES, count, start=start, end=end, cpu=0.95 * (end - start), **made),
        rows(tables.SENDS, count, seq=made["seq"], start=end, end=end + int(0.1 * MS), cpu=0.1 * MS),
        rows(tables.SAMPLES, len(sampled), time=sampled, weight=10 * MS, stack=2, stage=Stage.FETCH),
    ]


def with_syncs(marks):
    """In place of the loop code after each update."""
    marks[2 * len(STEP) - 1 :: 2 * len(STEP)] |= fmt.BEGINS | Activity.SYNC
    return marks


def device_rows(times):
    by_step = times.reshape(-1, 2 * len(STEP))
    queued, synced = by_step[:, 3::2].ravel(), by_step[:, -1]
    return [
        rows(tables.DEVICE_PROGRESS, len(queued), queued=queued, done=queued + int(0.15 * MS)),
        rows(tables.SYNCS, len(synced), start=synced, end=synced + int(0.15 * MS), stack=2),
    ]


def peak_with_children(pid):
    """Sampled, since the system keeps a peak only for each process. A page that they share counts once."""
    peak, parent = 0, psutil.Process(pid)
    while parent.is_running():
        with contextlib.suppress(psutil.Error):
            if children := parent.children():
                peak = max(peak, sum(each.memory_full_info().pss for each in [parent, *children]))
        time.sleep(0.25)
    return peak


def measure(steps, ranks=1, **kind):
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak of memory starts at its parent's.
        generating = multiprocessing.Process(target=generate, args=(Path(folder), ranks, steps), kwargs=kind)
        generating.start()
        generating.join()
        sizes, began = [path.stat().st_size for path in Path(folder).iterdir()], time.perf_counter()
        with (
            subprocess.Popen(
                [sys.executable, "-m", "unstall", "report", folder, "--json"], stdout=subprocess.PIPE
            ) as reporting,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            together = pool.submit(peak_with_children, reporting.pid)
            report = json.load(reporting.stdout)
            seconds = time.perf_counter() - began
            memory = max(os.wait4(reporting.pid, 0)[2].ru_maxrss * 1024, together.result())
    assert (report["ranks"], report["steps"], report["findings"][0]["cause"]) == (ranks, steps, "sample_cpu")
    size = f"{ranks:5,} ranks of {steps:9,} steps, {len(sizes):6,} files, {sum(sizes) / 1e6:5,.0f} MB"
    print(f"  {size}: {seconds:6.1f} s {memory / 1e9:5.2f} GB")
    return seconds, memory


def main(names):
    are_met = []
    for name in names or SIZES:
        full_size, small_size, most = SIZES[name]
        print(name)
        tenth, whole = measure(**small_size), measure(**full_size)
        targets = {}
        if most:
            targets[f"about {most[0]} s"] = whole[0] <= ABOUT * most[0]
            targets[f"about {most[1] / 1e9:.0f} GB"] = whole[1] <= ABOUT * most[1]
        targets["linear from a tenth"] = all(big <= ABOUT * 10 * small for big, small in zip(whole, tenth, strict=True))
        for text, is_met in targets.items():
            print(f"  Target, {text}: {'met' if is_met else 'MISSED'}")
            are_met.append(is_met)
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
