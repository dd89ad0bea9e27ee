"""What is kept of every rank's loaders, however many ranks there are."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import known_sum, sum_by
from unstall.analysis.loaders import Loader, delivered_counts
from unstall.store.columns import Array, Columns
from unstall.timeline import facts


@dataclass(frozen=True, eq=False)
class Tally:
    """A loader without its pulls and batches."""

    settings: facts.LoaderSettings
    epochs: Columns
    workers: Columns
    is_inner: bool
    is_nested: bool  # pulled from inside another loader
    is_trained_on: bool
    pulls: int  # that gave the trainer itself a batch
    samples: int | None
    tokens: int | None
    step_bytes: Array  # of the batches that each step used
    unrecorded_share: float  # of the batches that were delivered
    knows_run_queue: bool

    @property
    def name(self) -> str:
        return self.settings.dataset


def tally(loader: Loader, steps: Columns) -> Tally:
    pulls = loader.delivered
    # A loop that is left early has often just taken a batch, which it never trains on.
    is_used = pulls.start < (steps.end[-1] if len(steps) else np.inf)
    return Tally(
        loader.settings,
        loader.epochs,
        loader.workers,
        loader.is_inner,
        is_nested=bool(loader.pulls.nested.any()),
        is_trained_on=is_trained_on(loader, steps),
        pulls=int(pulls.is_outermost.sum()),
        samples=known_sum(delivered_counts(loader, "samples")[is_used]),
        tokens=known_sum(delivered_counts(loader, "tokens")[is_used]),
        step_bytes=sum_by(pulls.step, delivered_counts(loader, "nbytes").clip(min=0), len(steps)).astype(np.float32),
        unrecorded_share=float(np.mean(pulls.batch < 0)) if len(pulls) else 0.0,
        knows_run_queue=not len(loader.batches) or not np.isnan(loader.batches.run_queue).all(),
    )


def is_trained_on(loader: Loader, steps: Columns) -> bool:
    used_in = loader.pulls.step[loader.pulls.step >= 0]
    # Most, not all: a batch that was read ahead and never used is counted to the next step.
    return bool(np.sum(~steps.is_eval[used_in]) * 2 > len(used_in))
