"""Holds `unstall loader` to within 5% of a bare timing loop. The two take turns, since a machine's speed drifts."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

REPEATS = 5
WARMUP, BATCHES = 6, 100
TOLERANCE = 0.05


class Work(Dataset):
    """A sample takes a fixed time, spinning or asleep, so that only the profiler can make two runs differ."""

    def __init__(self, spin_ms=0.0, sleep_ms=0.0):
        self.spin_s, self.sleep_s = spin_ms / 1e3, sleep_ms / 1e3

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        until = time.perf_counter() + self.spin_s
        ids = torch.ones(128, dtype=torch.long)
        while time.perf_counter() < until:
            pass
        if self.sleep_s:
            time.sleep(self.sleep_s)
        return {"input_ids": ids, "attention_mask": ids}


def computing():
    return DataLoader(Work(spin_ms=1), batch_size=8)


def blocking():
    return DataLoader(Work(sleep_ms=1), batch_size=8)


def workers():
    return DataLoader(Work(sleep_ms=2), batch_size=8, num_workers=2)


def fast():
    return DataLoader(Work(spin_ms=0.1), batch_size=8)


def bare_loop(name):
    iterator = iter(globals()[name]())
    for _ in range(WARMUP):
        next(iterator)
    started = time.perf_counter()
    for _ in range(BATCHES):
        _batch = next(iterator)
    print((time.perf_counter() - started) / BATCHES * 1e3)


def output(*words):
    return json.loads(subprocess.check_output([sys.executable, *words], env={**os.environ, "OMP_NUM_THREADS": "1"}))


def compare(name):
    repeats = []
    for _ in range(REPEATS):
        bare_ms = output(__file__, "--bare", name)
        words = f"-m unstall loader --json --warmup {WARMUP} --batches {BATCHES}".split()
        profile = output(*words, f"{Path(__file__)}:{name}")
        repeats.append((bare_ms, profile["batch_ms"]["mean"] / bare_ms, profile["batches_per_s"] * bare_ms / 1e3))
    bare_ms, time_ratio, rate_ratio = map(statistics.median, zip(*repeats, strict=True))
    met = max(abs(time_ratio - 1), abs(rate_ratio - 1)) <= TOLERANCE
    print(
        f"{name} ({bare_ms:.2f} ms a batch): batch time {time_ratio:.3f} and rate {rate_ratio:.3f} of a bare loop's; "
        f"target within {TOLERANCE:.0%}: {'met' if met else 'MISSED'}"
    )
    return met


if __name__ == "__main__":
    if sys.argv[1:2] == ["--bare"]:
        bare_loop(sys.argv[2])
    else:
        results = [compare(name) for name in sys.argv[1:] or ("computing", "blocking", "workers", "fast")]
        sys.exit(not all(results))
