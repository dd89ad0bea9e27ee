"""The lines of start-up and of shutdown."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import RUNNING_OR_BLOCKED
from unstall.timeline.arrays import is_among
from unstall.timeline.stacks import Line

LINES_LISTED = 10


@dataclass(frozen=True)
class TimedLine:
    time_s: float
    where: Line


def lines_between(rank: Rank, start: float, seconds: float | None) -> list[TimedLine]:
    """The longest first. They add up to less than `seconds` where some of the time has no samples."""
    if seconds is None:
        return []
    samples = rank.stacks.own
    samples = samples[(samples.time > start) & (samples.time <= start + seconds)]
    samples = samples[is_among(samples.state, RUNNING_OR_BLOCKED)]
    profile = rank.stacks.profile(samples, samples.weight, min(seconds, float(samples.weight.sum())))
    return [TimedLine(hot.lost_s, hot.where) for hot in profile.hottest()[:LINES_LISTED]]
