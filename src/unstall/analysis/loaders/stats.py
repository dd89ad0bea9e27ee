"""What is kept of every rank's loaders, however many ranks there are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import Epochs, Loader
from unstall.analysis.loop.steps import Steps
from unstall.timeline.arrays import known_sum
from unstall.timeline.facts import LoaderSettings
from unstall.timeline.model import MAIN
from unstall.timeline.process import Process


@dataclass(frozen=True, eq=False)
class LoaderStats:
    settings: LoaderSettings
    epochs: Epochs
    last_workers: Sequence[Process]  # of its latest epoch
    is_inner: bool
    is_nested: bool  # read from inside another loader
    is_trained_on: bool
    batches: int  # that it gave to the loop itself
    samples: int | None
    tokens: int | None
    unrecorded_share: float  # of the batches that were delivered
    knows_run_queue: bool

    @property
    def name(self) -> str:
        return self.settings.dataset


def stats_of(loader: Loader, steps: Steps, processes: Sequence[Process]) -> LoaderStats:
    delivered, workers = loader.delivered, loader.workers[loader.workers.epoch == len(loader.epochs) - 1]
    # A loop that is left early has often just taken a batch, which it never trains on.
    is_used = delivered.start < (steps.end[-1] if len(steps) else np.inf)
    return LoaderStats(
        loader.settings,
        loader.epochs,
        [processes[number] for number in workers.process.tolist() if number > MAIN],
        loader.is_inner,
        is_nested=bool(loader.next_calls.nested.any()),
        is_trained_on=is_trained_on(loader, steps),
        batches=int(delivered.is_outermost.sum()),
        samples=known_sum(loader.delivered_counts("samples")[is_used]),
        tokens=known_sum(loader.delivered_counts("tokens")[is_used]),
        unrecorded_share=float(np.mean(delivered.batch < 0)) if len(delivered) else 0.0,
        knows_run_queue=not len(loader.batches) or not np.isnan(loader.batches.run_queue).all(),
    )


def is_trained_on(loader: Loader, steps: Steps) -> bool:
    used_in = loader.next_calls.step[loader.next_calls.step >= 0]
    # Most, not all: a batch that was read ahead and never used is counted to the next step.
    return bool(np.sum(~steps.is_eval[used_in]) * 2 > len(used_in))
