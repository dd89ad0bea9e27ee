"""The early part of a loop that passed its cap on disk, of which only totals are kept."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from unstall.analysis.rank import RankOverview, rank_of
from unstall.timeline.model import Source, Timeline, Totals


def measure(timeline: Timeline) -> tuple[float, float, Totals] | None:
    """Where the detail of a loop starts and ends, and the totals of all of it."""
    rank = rank_of(timeline)
    return None if rank is None else (rank.start, rank.end, rank.whole)


def aligned(source: Source, ranks: Sequence[RankOverview]) -> Source | None:
    """Ranks are compared update by update, so their detail must start at the same step. None if it does already."""
    if len(ranks) < 2 or not any(rank.earlier.seconds and rank.placement.in_group for rank in ranks):
        return None
    step = max(rank.earlier.steps - rank.earlier.eval_steps for rank in ranks) + 1
    own = {(rank.process.host, rank.process.pid) for rank in ranks}

    def cut(timeline: Timeline) -> Timeline:
        return _after_step(timeline, step) if (timeline.process.host, timeline.process.pid) in own else timeline

    return source.with_each(cut)


def _after_step(timeline: Timeline, step: int) -> Timeline:
    """Training steps count from 1, over the whole job."""
    if (rank := rank_of(timeline)) is None:
        return timeline
    ends, place = rank.steps.end[~rank.steps.is_eval], step - 1 - (rank.earlier.steps - rank.earlier.eval_steps)
    if not 0 <= place < len(ends) - 1:
        return timeline
    rest = dataclasses.replace(timeline, known_from=float(ends[place]), earlier=Totals())
    left = rank_of(rest)
    return timeline if left is None else dataclasses.replace(rest, earlier=rank.whole - left.whole)
