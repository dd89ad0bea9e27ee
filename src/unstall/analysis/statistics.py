"""How a set of durations is spread."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.timeline.table import Array

_MAD_TO_STD = 1.4826
_OUTLIER_STDS = 5
_OUTLIER_MEDIANS = 2


@dataclass(frozen=True)
class Spread:
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float


def spread_ms(seconds: Array) -> Spread | None:
    known = seconds[~np.isnan(seconds)] * 1000
    if not len(known):
        return None
    return Spread(float(known.mean()), *np.percentile(known, [50, 90, 95, 99, 100]).tolist())


@dataclass(frozen=True)
class Distribution:
    """A fuller account than `Spread`, in the unit of the values."""

    mean: float
    std: float
    min: float
    p50: float
    p75: float
    p90: float
    p95: float
    p99: float
    max: float


def distribution(values: Array) -> Distribution:
    """Of one value or more."""
    percentiles = np.percentile(values, [0, 50, 75, 90, 95, 99, 100]).tolist()
    return Distribution(float(values.mean()), float(values.std(ddof=len(values) > 1)), *percentiles)


def robust_std(values: Array) -> float:
    """From the median absolute deviation, which the tail does not move."""
    return _MAD_TO_STD * float(np.median(np.abs(values - np.median(values))))


def outlier_threshold(values: Array) -> float:
    """Far outside the usual spread, and far from the median even where there is no spread."""
    median = float(np.median(values))
    return max(median + _OUTLIER_STDS * robust_std(values), _OUTLIER_MEDIANS * median)
