"""A resumed job loads the batches before its saved position, only to drop them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.loaders.loader import BatchWaits, Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.timeline.arrays import count_before, stretches
from unstall.timeline.stacks import packages_of

# The least that the fix saves, as a share of the lost time: workers must still start and make a first batch.
_LEAST_SAVED = 0.8


def skipped_batches(context: RankContext) -> Iterator[Attribution]:
    rank = context.rank
    if not rank.has_model:
        return
    until = rank.start  # loaders that are read side by side skip in the same stretch of time
    for loader in rank.loaders:
        if len(skipped := _skipped(rank, loader)) < 2:
            continue
        # From the first batch on, which the workers' start is paid for in any case.
        first, last = count_before(rank.spans.start, np.array([max(until, skipped.end[0]), skipped.end[-1]]))
        until = max(until, float(skipped.end[-1]))
        if not (spans := context.remainder.in_spans(np.arange(first, last))):
            continue
        lost, epochs = spans.total, loader.epochs
        yield Attribution(
            "skipped_batches",
            message("skipped_batches.title", name=loader.name),
            lost,
            Portion(spans),
            rank.stacks.at_calls(epochs.stack[:1], np.array([lost])),
            [message("skipped_batches.count", batches=len(skipped), seconds=lost / len(skipped))],
            Fix(
                _advice(rank, loader),
                Gain.from_savings(rank.loop_s, lost, _LEAST_SAVED * lost, lost),
                [message("skipped_batches.other_draws")],
            ),
            loader.name,
            loader.settings.id,
        )


def _skipped(rank: Rank, loader: Loader) -> BatchWaits:
    """Those before its first step, if they are far more than any later step takes, and no later step uses them."""
    batches, steps = loader.delivered[loader.delivered.is_outermost], rank.steps
    following = count_before(steps.time, batches.end)
    first, last = stretches(following)
    if len(first) < 2 or steps.is_eval[following[0]]:
        return batches[:0]
    usual = int((last + 1 - first)[1:].max())
    count = int(last[0]) + 1 - usual
    # A whole pass before training, as for the data's statistics, is no resumption: that ends inside an epoch.
    ends_in_epoch = batches.place[last[0]] >= usual
    # A buffer that the loop fills first gives its batches to later steps.
    unused = len(batches) - np.count_nonzero(~steps.is_eval[following[0] :])
    is_many = count >= max(thresholds.FEWEST_SKIPPED_BATCHES, thresholds.OUTLIER_TIMES_TYPICAL * usual)
    return batches[: count if ends_in_epoch and is_many and unused > count / 2 else 0]


def _advice(rank: Rank, loader: Loader) -> Message:
    packages = packages_of([*loader.created_at, *rank.stacks.stack(int(loader.epochs.stack[0]))])
    if loader.settings.iterable:
        if "transformers" in packages:
            return message("transformers.resume_stream")
        return message("accelerate.stateful_loader" if "accelerate" in packages else "skipped_batches.keep_state")
    return message("accelerate.skip_first" if "accelerate" in packages else "skipped_batches.in_sampler")
