"""The loop waits for a loader, and the recording does not show what its workers did."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix
from unstall.diagnosis.context import RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import message
from unstall.timeline.codes import LOADER_CATEGORIES


def unrecorded_workers(context: RankContext) -> Iterator[Attribution]:
    rank, left = context.rank, context.remainder.total(*LOADER_CATEGORIES)
    for loader, stats in zip(rank.loaders, rank.loader_stats, strict=True):
        is_unrecorded = loader.worker_count and stats.unrecorded_share > thresholds.UNRECORDED_SHARE
        if not is_unrecorded or (lost := min(left, loader.lost_s)) <= 0:
            continue
        left -= lost
        epochs = loader.epochs
        yield Attribution(
            "input",
            message("input.title", name=loader.name),
            lost,
            Portion(categories=LOADER_CATEGORIES),
            rank.stacks.at_calls(epochs.stack, np.full(len(epochs), lost / len(epochs))),
            [message("input.wait", seconds=lost / len(loader.delivered))],
            Fix(message("input.record_workers"), context.at_most(lost)),
            loader.name,
            loader.settings.id,
        )
