"""Times a DataLoader under one setting, against a simulated step."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from unstall.capture.loaders.overrides import change
from unstall.errors import UnstallError
from unstall.experiments.harness.loaders import length_of, seed_generators, seed_loader, stop_iterator
from unstall.experiments.harness.loop import SimulatedStep, run_epoch
from unstall.experiments.tune.results import Settings

FEWEST_BATCHES = 10
_BATCHES_A_WORKER = 6


@dataclass(frozen=True)
class Timed:
    batches: int
    epoch_batches: int | None
    ms: float  # for one batch, with its share of the epoch's start and end


def time_loader(
    loader: Any, settings: Settings, step: SimulatedStep | None, batches: int, seconds: float, reopen: bool = True
) -> Timed:
    """Takes about `batches`, or for about `seconds`. Every trial gets the same samples."""
    change(loader, settings)
    workers = max(1, loader.num_workers)
    batches = max(batches, _BATCHES_A_WORKER * workers)
    seed_generators(0)
    seed_loader(loader, 0)
    start, arrivals = time.monotonic(), []
    iterator, length = iter(loader), length_of(loader)
    try:
        for _, arrived, _ in run_epoch(iterator, step):
            arrivals.append(arrived)
            count = len(arrivals)
            is_late = arrivals[-1] - arrivals[0] > seconds and count >= max(FEWEST_BATCHES, 2 * workers)
            # Workers deliver in turn, so their pace shows only once each has given as many batches.
            if (count >= batches or is_late) and count % workers == 0 and count != length:
                ending = None
                break
        else:
            length, ending = len(arrivals), time.monotonic()
        if not arrivals:
            raise UnstallError("The loader gave no batches.")
        opening = arrivals[0] - start
        if loader.persistent_workers and length and reopen:
            again = time.monotonic()
            next(iter(loader), None)
            opening = min(opening, time.monotonic() - again)
    finally:
        stop_iterator(loader, iterator)
    if ending is not None:
        return Timed(len(arrivals), length, (opening + ending - arrivals[0]) / len(arrivals) * 1000)
    steady = (arrivals[-1] - arrivals[workers - 1]) / (len(arrivals) - workers)
    return Timed(len(arrivals), length, (steady + (opening / length if length else 0)) * 1000)
