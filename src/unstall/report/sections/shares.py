"""The loop as the device spent it, on the model or on each kind of wait, and what the waiting costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from unstall.analysis.summary import Summary
from unstall.errors import UnstallError
from unstall.report import cells
from unstall.report.document import Bar, Bars, Stat
from unstall.report.labels import MODEL, category_label, colour_name
from unstall.wording import counted, figure, percent

SMALLEST_SHARE_SHOWN = 0.005


def share_bars(summary: Summary, label_width: int = 0) -> Bars | None:
    """The model, then the waits that are large enough to show, the largest first. None if waits are unknown."""
    if summary.lost is None or summary.waiting_share is None:
        return None

    def bar(label: str, colour: str, seconds: float) -> Bar:
        return Bar(label, colour, cells.duration(seconds), cells.percent(seconds / summary.loop_s))

    waits = [
        bar(category_label(category), colour_name(category), lost)
        for category, lost in sorted(summary.lost.items(), key=lambda item: -item[1])
        if lost >= SMALLEST_SHARE_SHOWN * summary.loop_s
    ]
    useful = max(0.0, 1 - summary.waiting_share) * summary.loop_s
    working = [bar(MODEL, MODEL, useful)]
    if evaluating := min(useful, summary.evaluation_s or 0):
        working = [bar("training", MODEL, useful - evaluating), bar("evaluation", MODEL, evaluating)]
    return Bars("Where the time went" + " (mean over ranks)" * (summary.ranks > 1), [*working, *waits], label_width)


def waiting(summary: Summary, of: str = "the time") -> str:
    if summary.waiting_share is None and summary.is_traced:
        return "Waiting is unknown: the trace has no device events"
    if summary.waiting_share is None:
        return f"Waiting is unknown: unstall cannot time the {summary.device} device"
    return f"Waiting {percent(summary.waiting_share)} of {of}"


def rates_of(summary: Summary) -> dict[str, float]:
    """What is known of steps, samples and tokens a second."""
    rates = {"steps": summary.steps_per_s, "samples": summary.samples_per_s, "tokens": summary.tokens_per_s}
    return {name: rate for name, rate in rates.items() if rate is not None}


def throughput(summary: Summary) -> list[Stat]:
    return [Stat(figure(rate), f"{name}/s") for name, rate in rates_of(summary).items()]


@dataclass(frozen=True)
class Cost:
    """Each rank is taken to hold one GPU."""

    summary: Summary
    gpu_hour: float

    def __post_init__(self) -> None:
        if not 0 < self.gpu_hour < math.inf:
            raise UnstallError(f"The cost of a GPU-hour must be a number above zero, not {self.gpu_hour}.")

    def a_day(self, share: float) -> str:
        """Of losing this share of the loop all day."""
        return _dollars(share * 24 * self.summary.ranks * self.gpu_hour)

    def __str__(self) -> str:
        share, ranks = self.summary.waiting_share, self.summary.ranks
        if share is None:
            return "What waiting costs is unknown."
        spent = _dollars(share * self.summary.loop_s / 3600 * ranks * self.gpu_hour)
        basis = f"{spent} in this run, for {counted(ranks, 'GPU')} at {_dollars(self.gpu_hour)} an hour"
        return f"Waiting costs {self.a_day(share)} a day of training: {basis}."


def _dollars(amount: float) -> str:
    return "under $0.01" if 0 < amount < 0.005 else f"${amount:,.{0 if amount >= 100 else 2}f}"
