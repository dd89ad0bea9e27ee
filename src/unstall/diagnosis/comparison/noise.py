"""How sure one can be of a difference between two sets of runs."""

from __future__ import annotations

import numpy as np

from unstall.timeline.table import Array

_Z_95 = 1.96
# What is assumed of the noise between runs counts for as much as this many runs would.
_ASSUMED_RUNS = 2


def margin_of_difference(before: Array, after: Array, assumed_share: float) -> float:
    """Half the 95% interval of the difference of means. Each side has a row for each run, and a column for each block.

    One run cannot show how runs differ, so they are assumed to by `assumed_share` until more of them tell.
    """
    scale = after.mean() / max(before.mean(), 1e-30)
    within = min(_within(before, after), _within(before * scale, after))
    return _margin(before, after, _between(before, assumed_share) + _between(after, assumed_share) + within)


def margin_of_ratio(before: Array, after: Array, assumed_share: float) -> float:
    """The same for the ratio of the means, as a share of it."""
    old, new = before / before.mean(), after / after.mean()
    # A change may scale every block, or take the same time out of some: neither is noise.
    within = min(_within(old, new), _within(before, after) / max(before.mean(), after.mean()) ** 2)
    return _margin(before, after, _between(old, assumed_share) + _between(new, assumed_share) + within)


def _between(side: Array, assumed_share: float) -> float:
    means = side.mean(axis=1)
    squares = ((means - means.mean()) ** 2).sum() + _ASSUMED_RUNS * (assumed_share * means.mean()) ** 2
    return float(squares / (len(means) - 1 + _ASSUMED_RUNS) / len(means))


def _within(before: Array, after: Array) -> float:
    """Blocks are paired, so that what both runs do at one point (an epoch's end, a save) is not taken for noise."""
    if min(len(before), len(after)) > _ASSUMED_RUNS:  # then the scatter of the runs holds it
        return 0.0
    return float((after.mean(axis=0) - before.mean(axis=0)).var(ddof=1) / before.shape[1])


def _margin(before: Array, after: Array, variance: float) -> float:
    freedom = len(before) + len(after) + 2 * _ASSUMED_RUNS + before.shape[1] - 3
    return float(_Z_95 * (1 + 1.25 / freedom) * np.sqrt(variance))  # close to Student's t
