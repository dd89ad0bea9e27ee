"""How much training each step did, in every measure that the recording has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.analysis.loop.steps import Steps
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before, sum_by
from unstall.timeline.table import Array, Integers, Table

# A step that took this many times the usual number of batches did not train on them all: some were skipped on
# resuming, or went to an evaluation that called no module.
_TOO_MANY_BATCHES = 3


@dataclass(frozen=True, eq=False)
class Work:
    """One rank's. Each array has an entry for every step, which is zero for evaluation."""

    rank: Rank
    trains: bool  # a job that never does is measured by all its steps
    steps: Array
    samples: Array | None
    tokens: Array | None
    elements: Array | None  # of the model's input; known where `samples` is only that input's first dimension

    @property
    def has_loader(self) -> bool:
        return self.samples is not None and self.elements is None


def work_of(rank: Rank) -> Work:
    steps = rank.steps
    trains = not steps.is_eval.all()
    counted = ~steps.is_eval if trains else np.ones(len(steps), dtype=bool)
    loaders = [loader for loader in rank.loaders if not loader.is_inner]
    loaders = loaders or [loader for loader in rank.loaders if not loader.next_calls.nested.any()]
    if loaders:
        batches = _Used.join(_batches(loader, steps, trains) for loader in loaders)
        samples, tokens = (_by_step(batches.step, amount, counted) for amount in (batches.samples, batches.tokens))
        if samples is not None:
            counted &= _is_fed_for_training(batches, len(steps)) | steps.has_backward
            return Work(rank, trains, counted, samples * counted, None if tokens is None else tokens * counted, None)
    inputs = rank.timeline.inputs
    step = np.searchsorted(steps.end, inputs.time, side="right")
    step[(inputs.time < rank.start) | (step == len(steps))] = -1
    samples, elements = (_by_step(step, amount, counted) for amount in (inputs.rows, inputs.elements))
    for amounts in (samples, elements):
        if amounts is not None:  # a step that follows a loader's unused batch seems fed, and has no row
            amounts[counted & (amounts == 0)] = np.median(amounts[amounts > 0])
    return Work(rank, trains, counted, samples, None, elements)


@dataclass(frozen=True, eq=False)
class _Used(Table):
    step: Integers  # -1 for a batch that was not trained on
    used_by: Integers  # its step all the same
    samples: Integers
    tokens: Integers


def _batches(loader: Loader, steps: Steps, trains: bool) -> _Used:
    next_calls = loader.delivered
    used_by = next_calls.step.copy()
    if len(steps):  # a step that is marked by hand takes batches after it has begun
        used_by[(used_by < 0) & (next_calls.start < steps.end[-1])] = len(steps) - 1
    has_backward, is_used = np.append(steps.has_backward, False)[used_by], used_by >= 0
    trained, others = (
        sum_by(next_calls.epoch, mask, len(loader.epochs)) for mask in (has_backward, is_used & ~has_backward)
    )
    # An evaluation that is left early has often just taken a batch, which seems to go to the next training step.
    is_training = ((trained > 1) | ((trained == 1) & (others == 0)) | (not trains))[next_calls.epoch]
    samples, tokens = (loader.delivered_counts(column) for column in ("samples", "tokens"))
    return _Used(step=np.where(is_training, used_by, -1), used_by=used_by, samples=samples, tokens=tokens)


def _is_fed_for_training(batches: _Used, steps: int) -> Array:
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


def finished_at(rank: Rank, step: int) -> float:
    """When the device had done that step's work."""
    end, spans = float(rank.steps.end[step]), rank.spans
    span = int(count_before(spans.start, np.array([end]))[0])
    return end + float(spans.backlog[span]) if span < len(spans) else rank.end
