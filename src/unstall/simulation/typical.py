"""Typical costs stand in for those that a run did not show."""

from __future__ import annotations

import numpy as np

from unstall.timeline import facts

# A turn of an empty Python loop, on the machine where the typical costs were measured.
_BYTECODE_S = 17e-9


def pace_of(machine: facts.Machine | None) -> float:
    """Process work follows the speed of bytecode only loosely."""
    return float(np.sqrt(machine.bytecode_s / _BYTECODE_S)) if machine else 1.0


def known_or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
