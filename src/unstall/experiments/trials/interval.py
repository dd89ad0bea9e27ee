"""A speed-up and its interval from a few runs on each side, and whether more runs are needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.experiments.trials.results import Outcome

FEWEST_RUNS, MOST_RUNS = 2, 8  # on each side
SMALLEST_GAIN = 1.03  # worth an edit
NO_GAIN_BELOW = 1.06  # an interval that ends here is not followed further
# Two runs that agree by chance must not pass for certainty, so the noise that is assumed counts as this many runs.
_ASSUMED_RUNS = 2
# Student's t for 99%, by degrees of freedom. At 95%, looking after every run would call noise a gain too often.
_T = {2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 8: 3.36, 10: 3.17, 16: 2.92}


@dataclass(frozen=True)
class Speedup:
    likely: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        if self.low > 1 and self.likely >= SMALLEST_GAIN:
            return Outcome.FASTER
        if self.high < 1:
            return Outcome.SLOWER
        return Outcome.NO_GAIN if self.high < NO_GAIN_BELOW else Outcome.UNCLEAR


def speedup_of(before: Sequence[float], after: Sequence[float], assumed_noise: float) -> Speedup:
    """Each side has the time that each of its runs took. `assumed_noise` is how runs differ, as a share."""
    old, new = np.log(before), np.log(after)
    freedom = len(old) + len(new) - 2 + _ASSUMED_RUNS
    variance = (len(old) * old.var() + len(new) * new.var() + _ASSUMED_RUNS * assumed_noise**2) / freedom
    margin = np.interp(freedom, list(_T), list(_T.values())) * np.sqrt(variance * (1 / len(old) + 1 / len(new)))
    difference = old.mean() - new.mean()
    return Speedup(*np.exp([difference, difference - margin, difference + margin]).tolist())
