"""`unstall tune` against an exhaustive grid: how close it lands, and in what share of the time.

python benchmarks/tune.py [cpu_bound|latency_bound|heavy_tailed]...
"""

import hashlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
import warnings

import torch
from torch.utils.data import DataLoader

STEP_MS = 10
BATCHES, BATCH = 96, 4
GRID = [{"num_workers": 0}] + [
    {"num_workers": workers, "prefetch_factor": prefetch, "in_order": in_order}
    for workers, prefetch, in_order in itertools.product((1, 2, 3, 4, 6, 8, 12, 16), (2, 4, 16), (True, False))
    if workers > 1 or in_order
]
FINALISTS, REPEATS = 3, 3


class Rows:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return BATCHES * BATCH

    def __getitem__(self, index):
        self.read(index)
        return torch.ones(4)


def _compute(_):
    hashlib.pbkdf2_hmac("sha256", b"", b"", 12_000)


def _wait(_):
    time.sleep(0.01)


def _wait_mostly_little(index):
    time.sleep(min(0.3, random.Random(index).lognormvariate(-6.5, 1.8)))


def cpu_bound(**settings):
    return DataLoader(Rows(_compute), BATCH, **{"num_workers": 1, **settings})


def latency_bound(**settings):
    return DataLoader(Rows(_wait), BATCH, **{"num_workers": 1, **settings})


def heavy_tailed(**settings):
    return DataLoader(Rows(_wait_mostly_little), BATCH, **{"num_workers": 1, **settings})


def epoch_s(make, settings):
    """Without starting and ending workers, which persistent ones pay only once."""
    batches = iter(make(**{**settings, "persistent_workers": settings["num_workers"] > 0}))
    start = time.perf_counter()
    for _ in batches:
        time.sleep(STEP_MS / 1000)
    return time.perf_counter() - start


def compare(make):
    start = time.perf_counter()
    target = f"{__file__}:{make.__name__}"
    command = [sys.executable, "-m", "unstall", "tune", "--step-ms", str(STEP_MS), "--json", target]
    chosen = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["best"]
    tuned_at = time.perf_counter()
    finalists = sorted(GRID, key=lambda settings: epoch_s(make, settings))[:FINALISTS]
    share = (tuned_at - start) / (time.perf_counter() - tuned_at)
    # The grid's best single time is partly luck, so its finalists and the choice are timed again, in turn.
    repeats = [[epoch_s(make, settings) for settings in (chosen, *finalists)] for _ in range(REPEATS)]
    ours, *theirs = map(statistics.median, zip(*repeats, strict=True))
    print(f"{make.__name__:14} {ours / min(theirs) - 1:+.1%} off the best, in {share:.0%} of the grid's time: {chosen}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or ["cpu_bound", "latency_bound", "heavy_tailed"]:
        compare(globals()[name])
