"""Quantities as people read them."""

from __future__ import annotations

UNKNOWN = "unknown"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds == 0:
        return "0"
    for unit, size, from_size in (("h", 3600, 7200), ("min", 60, 600), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if abs(seconds) >= from_size:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds * 1e6)} µs"


def milliseconds(value: float | None) -> str:
    return duration(None if value is None else value / 1000)


def size(nbytes: float | None) -> str:
    if nbytes is None:
        return UNKNOWN
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(nbytes) >= scale:
            return f"{figure(nbytes / scale)} {unit}"
    return f"{nbytes:.0f} B"


def figure(value: float | None) -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def amount(value: float) -> str:
    """A count that may be a mean."""
    return f"{value:,.0f}" if float(value).is_integer() else figure(value)


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"{count:,.0f} {noun if round(count) == 1 else plural or noun + 's'}"


def speedup(likely: float, low: float | None, high: float | None) -> str:
    return f"{likely:.2f}x" + (f" ({low:.2f}-{high:.2f})" if low and high else "")


def listed(numbers: list[int]) -> str:
    """`0-3, 7`, from sorted numbers."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def ranks_named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
