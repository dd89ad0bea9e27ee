"""Checks that the public classes share."""

from __future__ import annotations

import numbers

from unstall.errors import UnstallError


def positive_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UnstallError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)
