"""A summary as one flat dictionary, as experiment trackers take it."""

from __future__ import annotations

from unstall.analysis.summary import Summary
from unstall.report.sections.shares import rates_of
from unstall.timeline.codes import Category

PREFIX = "unstall/"
_RATES = ("steps", "samples", "tokens")
KEYS = (
    *("waiting_share", "window_s", *(f"{name}_per_s" for name in _RATES)),
    *(f"{name}/{part}" for name in ("step_ms", "wait_ms") for part in ("p50", "p99", "max")),
    *(f"{name}/{category.name}" for name in ("lost_share", "ledger_share") for category in Category),
)


def flat_metrics(summary: Summary, prefix: str) -> dict[str, float]:
    """What is unknown is left out, since trackers take neither None nor NaN."""
    flat: dict[str, float | None] = {"waiting_share": summary.waiting_share, "window_s": summary.loop_s}
    flat.update({f"{name}_per_s": rate for name, rate in rates_of(summary).items()})
    for name, spread in (("step_ms", summary.step_ms), ("wait_ms", summary.wait_ms)):
        flat.update({f"{name}/{part}": getattr(spread, part) for part in ("p50", "p99", "max") if spread})
    for name, seconds in (("lost_share", summary.lost), ("ledger_share", summary.ledger)):
        flat.update({f"{name}/{category}": each / summary.loop_s for category, each in (seconds or {}).items()})
    return {prefix + name: float(value) for name, value in flat.items() if value is not None}
