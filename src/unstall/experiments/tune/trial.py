"""Times a DataLoader under one setting, against a simulated step."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unstall.capture.loaders.overrides import change
from unstall.errors import UnstallError
from unstall.experiments.harness.loaders import length_of, seed_loader, stop_iterator
from unstall.experiments.harness.step import oversleep_s
from unstall.experiments.tune.results import Settings, Step

FEWEST_BATCHES = 10
_ROUNDS_OF_WORKERS = 6


class SimulatedStep(torch.nn.Module):
    """It takes cores from the workers as the real step does. Its parameter makes the recorder see a model."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.square = torch.nn.Parameter(torch.ones(128, 128, device="cpu"), requires_grad=False)
        self._cpu_s = step.ms / 1000 * step.cpu_share
        self._sleep_s = max(0.0, step.ms / 1000 - self._cpu_s - oversleep_s())
        torch.set_num_threads(step.threads)

    def forward(self) -> None:
        until = time.thread_time() + self._cpu_s
        while time.thread_time() < until:
            torch.mm(self.square, self.square)
        time.sleep(self._sleep_s)


@dataclass(frozen=True)
class Timed:
    batches: int
    epoch_batches: int | None
    ms: float  # for one batch, with its share of the epoch's start and end


def time_loader(
    loader: Any, settings: Settings, step: Callable[[], object], batches: int, seconds: float, reopen: bool = True
) -> Timed:
    """Pulls about `batches`, or for about `seconds`. Every trial gets the same samples."""
    change(loader, settings)
    workers = max(1, loader.num_workers)
    batches = max(batches, _ROUNDS_OF_WORKERS * workers)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    seed_loader(loader, 0)
    start, arrivals = time.perf_counter(), []
    iterator, length = iter(loader), length_of(loader)
    try:
        for _ in iterator:
            arrivals.append(time.perf_counter())
            step()
            count = len(arrivals)
            is_late = arrivals[-1] - arrivals[0] > seconds and count >= max(FEWEST_BATCHES, 2 * workers)
            # Workers deliver in rounds, so only a whole one shows their pace.
            if (count >= batches or is_late) and count % workers == 0 and count != length:
                ending = None
                break
        else:
            length, ending = len(arrivals), time.perf_counter()
        if not arrivals:
            raise UnstallError("The loader gave no batches.")
        opening = arrivals[0] - start
        if loader.persistent_workers and length and reopen:
            again = time.perf_counter()
            next(iter(loader), None)
            opening = min(opening, time.perf_counter() - again)
    finally:
        stop_iterator(loader, iterator)
    if ending is not None:
        return Timed(len(arrivals), length, (opening + ending - arrivals[0]) / len(arrivals) * 1000)
    steady = (arrivals[-1] - arrivals[workers - 1]) / (len(arrivals) - workers)
    return Timed(len(arrivals), length, (steady + (opening / length if length else 0)) * 1000)
