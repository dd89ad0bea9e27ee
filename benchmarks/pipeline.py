"""Holds the cache and Prefetch to their targets. Each figure is the median of ratios from adjacent epochs."""

import statistics
import sys
import tempfile
import time
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np

from unstall.experiments.bench import audio
from unstall.experiments.bench.modes import Bench, Pipeline, open_mode
from unstall.experiments.bench.results import AudioSettings, Request
from unstall.experiments.bench.source import Source
from unstall.experiments.bench.task import time_epochs
from unstall.experiments.harness.takeover import Taken
from unstall.pipeline import Prefetch

ROUNDS = 45


def epoch_s(pipeline, step_ms):
    return time_epochs(pipeline, step_ms, Request(epochs=1, warmup=0), lambda position, batch: 1).wall_s


def cache_against_eager(step_ms):
    with tempfile.TemporaryDirectory() as folder:
        loader = audio.make_loader(folder, **asdict(AudioSettings()))
        bench = Bench(Source(Taken(loader, "audio", 0, []), len(loader)), Path(folder), 0)
        with open_mode("eager", bench) as eager, open_mode("cached_later", bench) as cached:
            return [epoch_s(eager, step_ms) / epoch_s(cached, step_ms) for _ in range(ROUNDS)]


class Compressed:
    """zlib releases the GIL. It times its own fetches, since a shared machine's speed drifts."""

    def __init__(self):
        self.content = zlib.compress(np.random.default_rng(0).integers(16, size=10**6, dtype=np.uint8).tobytes())
        self.fetches = []

    def __iter__(self):
        self.fetches.clear()
        for _ in range(50):
            started = time.perf_counter()
            batch = zlib.decompress(self.content, bufsize=10**6)
            self.fetches.append(time.perf_counter() - started)
            yield batch


def prefetch_against_the_slower_part(step_per_fetch):
    batches, ratios = Compressed(), []
    for _ in range(ROUNDS // 9):
        list(batches)
        step_s = step_per_fetch * statistics.mean(batches.fetches)
        wall_s = epoch_s(Pipeline(Prefetch(batches)), step_s * 1e3)
        ratios.append(wall_s / max(sum(batches.fetches), step_s * len(batches.fetches)))
    return ratios


def report(name, ratios, lowest=0, highest=float("inf")):
    median = statistics.median(ratios)
    met = lowest <= median <= highest
    target = f"at least {lowest}" if lowest else f"at most {highest}"
    print(f"{name}: {median:.3f} ({min(ratios):.3f}-{max(ratios):.3f}); target {target}: {'met' if met else 'MISSED'}")
    return met


if __name__ == "__main__":
    met = [report("cached_later over eager, samples a second, 5 ms step", cache_against_eager(5), lowest=0.95)]
    for share in (0.5, 1, 2):
        name = f"Prefetch over max(fetch, step), step = {share} x fetch"
        met.append(report(name, prefetch_against_the_slower_part(share), highest=1.1))
    sys.exit(not all(met))
