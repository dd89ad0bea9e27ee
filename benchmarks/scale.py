"""The time and memory that reporting takes, on generated recordings, at full size and at a tenth.

python benchmarks/scale.py [steps|ranks]...
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from unstall.store import format as fmt
from unstall.store import notes, tables
from unstall.store.reader import row_type
from unstall.store.tables import Activity, Stage, ThreadState

# Ranks, steps, and the seconds and bytes that a report may take.
SIZES = {"steps": (1, 1_000_000, 5, 1e9), "ranks": (1024, 10_000, 60, 4e9)}
ABOUT = 1.25
MS = 1e6
STEPS_A_FLUSH, RANKS_A_HOST, WORKERS = 25, 8, 2
# A step of 20 ms, a quarter of it spent waiting for workers: each activity, its time, and the time after it.
STEP = [
    (Activity.PULL, 5.0, 0.1),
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
    blocks = [fmt.file_header(origin), fmt.block(fmt.NOTES, 0, b"".join(each.encode() for each in lines + own_notes))]
    for flush in range(flushes):
        for kind, array in parts:
            if len(part := array[len(array) * flush // flushes : len(array) * (flush + 1) // flushes]):
                blocks.append(fmt.block(kind, 1, part.tobytes()))
    (folder / f"{host}-{pid}{fmt.SUFFIX}").write_bytes(b"".join([*blocks, fmt.block(fmt.END, 0, b"")]))


def generate(folder, ranks, steps):
    flushes, number = steps // STEPS_A_FLUSH, np.arange(steps)
    for rank in range(ranks):
        lengths = np.tile(np.ravel([phase[1:] for phase in STEP]), steps) * MS
        lengths *= np.random.default_rng(rank).uniform(0.9, 1.1, len(lengths))
        times = (1000 * MS + np.cumsum(lengths) - lengths).astype(np.int64)
        codes = np.tile(np.ravel([(fmt.BEGINS | phase[0], Activity.OTHER) for phase in STEP]), steps)
        asked, got, forward = (times[place :: 2 * len(STEP)] for place in (0, 1, 4))
        host, pid, ticks = f"host{rank // RANKS_A_HOST}", 1000 + 10 * rank, asked[::STEPS_A_FLUSH]
        usage = rows(tables.USAGE, len(ticks), time=ticks, cpu=ticks / 2, thread_cpu=ticks / 2)
        pulled = {"start": asked + 1, "end": got - 1, "worker": number % WORKERS, "seq": number // WORKERS}
        trainer = [
            (fmt.MARKS, times << fmt.MARK_SHIFT | codes),
            rows(tables.STEPS, steps, time=forward - 1),
            rows(tables.EPOCHS, 1, start=asked[0] - 2, end=asked[0] - 1, workers=WORKERS),
            rows(tables.EPOCH_WORKERS, WORKERS, index=range(WORKERS), pid=pid + 1 + np.arange(WORKERS)),
            rows(tables.PULLS, steps, cpu=0.2 * MS, **pulled),
            rows(tables.SAMPLES, steps // 2, time=asked[::2] + MS, weight=10 * MS, stack=2, state=ThreadState.BLOCKED),
            usage,
        ]
        loader = notes.Loader(0, "Rows", batch_size=32, num_workers=WORKERS, prefetch_factor=2)
        write(folder, host, pid, 0, [loader, notes.Rank(rank, ranks)], trainer, flushes)
        for worker in range(WORKERS):
            end = got[worker::WORKERS] - int(0.3 * MS)
            start, count = np.append(asked[0], end[:-1]), len(end)
            made = {"seq": np.arange(count), "samples": 32, "tensors": 2, "nbytes": 4096, "tokens": -1, "positions": -1}
            sampled = (start[:, None] + (end - start)[:, None] * [0.1, 0.4, 0.6, 0.9]).ravel()
            parts = [
                rows(tables.FETCHERS, 1, start=asked[0] - 1, end=asked[0]),
                rows(tables.BATCHES, count, start=start, end=end, cpu=0.95 * (end - start), **made),
                rows(tables.SENDS, count, seq=made["seq"], start=end, end=end + int(0.1 * MS), cpu=0.1 * MS),
                rows(tables.SAMPLES, len(sampled), time=sampled, weight=10 * MS, stack=2, stage=Stage.FETCH),
                usage,
            ]
            write(folder, host, pid + 1 + worker, int(asked[0] - 1), [notes.Worker()], parts, flushes)


def measure(ranks, steps):
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), ranks, steps)
        written, began = sum(path.stat().st_size for path in Path(folder).iterdir()), time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "unstall", "report", folder, "--json"], stdout=subprocess.PIPE
        ) as reporting:
            report = json.load(reporting.stdout)
            memory = os.wait4(reporting.pid, 0)[2].ru_maxrss * 1024
        seconds = time.perf_counter() - began
    assert (report["ranks"], report["steps"], report["findings"][0]["cause"]) == (ranks, steps, "sample_cpu")
    print(f"  {ranks:5,} ranks of {steps:9,} steps, {written / 1e6:5,.0f} MB: {seconds:6.1f} s {memory / 1e9:5.2f} GB")
    return seconds, memory


def main(names):
    are_met = []
    for name in names or SIZES:
        ranks, steps, most_s, most_bytes = SIZES[name]
        print(name)
        tenth, whole = measure(*((ranks // 10, steps) if ranks > 1 else (1, steps // 10))), measure(ranks, steps)
        for text, is_met in {
            f"about {most_s} s": whole[0] <= ABOUT * most_s,
            f"about {most_bytes / 1e9:.0f} GB": whole[1] <= ABOUT * most_bytes,
            "linear from a tenth": all(big <= ABOUT * 10 * small for big, small in zip(whole, tenth, strict=True)),
        }.items():
            print(f"  Target, {text}: {'met' if is_met else 'MISSED'}")
            are_met.append(is_met)
    return not all(are_met)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
