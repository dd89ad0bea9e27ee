"""How much training each step did, in every measure that the recording has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import count_before, sum_by
from unstall.analysis.loaders import Loader, delivered_counts
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Array, Columns
from unstall.store.tables import INPUTS

# A step that took this many times the usual number of batches did not train on them all: some were skipped on
# resuming, or went to an evaluation that called no module.
_TOO_MANY_BATCHES = 3


@dataclass(frozen=True, eq=False)
class Work:
    """One rank's. Each array has an entry for every step, which is zero for evaluation."""

    trainer: Trainer
    trains: bool  # a job that never does is measured by all its steps
    steps: Array
    samples: Array | None
    tokens: Array | None
    elements: Array | None  # of the model's input; known where `samples` is only that input's first dimension

    @property
    def has_loader(self) -> bool:
        return self.samples is not None and self.elements is None


def work_of(trainer: Trainer) -> Work:
    steps = trainer.steps
    trains = not steps.is_eval.all()
    counted = ~steps.is_eval if trains else np.ones(len(steps), dtype=bool)
    loaders = [loader for loader in trainer.loaders if not loader.is_inner]
    loaders = loaders or [loader for loader in trainer.loaders if not loader.pulls.nested.any()]
    if loaders:
        batches = Columns.join(_batches(loader, steps, trains) for loader in loaders)
        samples, tokens = (_by_step(batches.step, amount, counted) for amount in (batches.samples, batches.tokens))
        if samples is not None:
            counted &= _is_fed_for_training(batches, len(steps)) | steps.has_backward
            return Work(trainer, trains, counted, samples * counted, None if tokens is None else tokens * counted, None)
    inputs = trainer.log.rows(INPUTS, trainer.thread)
    step = np.searchsorted(steps.end, inputs.time, side="right")
    step[(inputs.time < trainer.start) | (step == len(steps))] = -1
    samples, elements = (_by_step(step, amount, counted) for amount in (inputs.rows, inputs.elements))
    for amounts in (samples, elements):
        if amounts is not None:  # a step that follows a loader's unused batch seems fed, and has no row
            amounts[counted & (amounts == 0)] = np.median(amounts[amounts > 0])
    return Work(trainer, trains, counted, samples, None, elements)


def _batches(loader: Loader, steps: Columns, trains: bool) -> Columns:
    """`step` is -1 for a batch that was not trained on; `used_by` is its step all the same."""
    pulls = loader.delivered
    used_by = pulls.step.copy()
    if len(steps):  # a step that is marked by hand takes batches after it has begun
        used_by[(used_by < 0) & (pulls.start < steps.end[-1])] = len(steps) - 1
    has_backward, is_used = np.append(steps.has_backward, False)[used_by], used_by >= 0
    trained, others = (
        sum_by(pulls.epoch, mask, len(loader.epochs)) for mask in (has_backward, is_used & ~has_backward)
    )
    # An evaluation that is left early has often just taken a batch, which seems to go to the next training step.
    is_training = ((trained > 1) | ((trained == 1) & (others == 0)) | (not trains))[pulls.epoch]
    samples, tokens = (delivered_counts(loader, column) for column in ("samples", "tokens"))
    return Columns(step=np.where(is_training, used_by, -1), used_by=used_by, samples=samples, tokens=tokens)


def _is_fed_for_training(batches: Columns, steps: int) -> Array:
    """False for a step of an epoch that trained nothing: an evaluation that left gradients on."""
    fed, fed_for_training = (sum_by(step, np.ones(len(batches)), steps) > 0 for step in (batches.used_by, batches.step))
    return np.asarray(fed_for_training | ~fed)


def _by_step(step: Array, amount: Array, counted: Array) -> Array | None:
    """The sum of the batches that each counted step took; None if no size is known."""
    is_kept = np.append(counted, False)[step]
    step, amount = step[is_kept], amount[is_kept]
    if not (amount > 0).any():
        return None
    total = sum_by(step, np.where(amount < 0, amount[amount >= 0].mean(), amount), len(counted))
    batches = np.bincount(step, minlength=len(counted))
    is_fed = batches > 0
    total[batches > _TOO_MANY_BATCHES * np.median(batches[is_fed])] = np.median(total[is_fed])
    after = int(step.max()) + 1  # from here on the job trained on batches that it had kept, as itertools.cycle does
    total[after:] = counted[after:] * total[:after][counted[:after]].mean()
    return total


def finished_at(trainer: Trainer, step: int) -> float:
    """When the device had done that step's work."""
    end, timeline = float(trainer.steps.end[step]), trainer.timeline
    segment = int(count_before(timeline.start, np.array([end]))[0])
    return end + float(timeline.backlog[segment]) if segment < len(timeline) else trainer.end
