"""How sure one can be of a difference between two sets of runs."""

from __future__ import annotations

import numpy as np

from unstall.store.columns import Array

_Z_95 = 1.96
# What is assumed of the noise between runs counts for as much as this many runs would.
_ASSUMED_RUNS = 2


def uncertainty(before: Array, after: Array, assumed_share: float) -> float:
    """Half the 95% interval of the difference of means. Each side has a row for each run, and a column for each block.

    One run cannot show how runs differ, so they are assumed to by `assumed_share` until more of them tell.
    """
    between = 0.0
    for side in (before, after):
        means = side.mean(axis=1)
        squares = ((means - means.mean()) ** 2).sum() + _ASSUMED_RUNS * (assumed_share * means.mean()) ** 2
        between += squares / (len(means) - 1 + _ASSUMED_RUNS) / len(means)
    # Blocks are paired, so that what both runs do at the same point (an epoch's end, a save) is not taken for noise.
    old, new = before.mean(axis=0), after.mean(axis=0)
    left = min((new - old).var(ddof=1), (new - old * new.mean() / max(old.mean(), 1e-30)).var(ddof=1))
    within = left / len(old) if min(len(before), len(after)) < 3 else 0.0
    freedom = len(before) + len(after) + 2 * _ASSUMED_RUNS + len(old) - 3
    return float(_Z_95 * (1 + 1.25 / freedom) * np.sqrt(between + within))  # close to Student's t
