"""What `loader`, `bench` and `tune` share of the sleep that stands in for a model."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

from unstall.errors import UnstallError

_LONGEST_MS = 60_000
_CALIBRATION_S = 0.001
_CALIBRATIONS = 15


def check_step_ms(step_ms: float) -> None:
    if not 0 < step_ms <= _LONGEST_MS:
        raise UnstallError(f"--step-ms must be above 0 and at most {_LONGEST_MS:,}, not {step_ms:g}.")


def oversleep_s(clock: Callable[[], float] = time.perf_counter, sleep: Callable[[float], None] = time.sleep) -> float:
    """The system wakes a sleeper late, which is no fault of the pipeline."""
    late = []
    for _ in range(_CALIBRATIONS):
        started = clock()
        sleep(_CALIBRATION_S)
        late.append(clock() - started - _CALIBRATION_S)
    # The low end, since a busy machine would otherwise shorten every step.
    return statistics.quantiles(late, n=4)[0]
