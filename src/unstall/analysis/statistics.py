"""How a set of durations is spread."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.store.columns import Array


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
