"""The loop as the device spent it: on the model, or on each kind of wait."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.summary import Summary
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.wording import duration, figure, percent

MODEL = "model"
SMALLEST_SHARE_SHOWN = 0.005
_LABELS = {"other": "loop code", "gc": "garbage collection"}


def category_label(category: str) -> str:
    is_useful = any(category == each.name for each in MODEL_CATEGORIES)
    return f"GIL, in {category}" if is_useful else _LABELS.get(category, category.replace("_", " "))


@dataclass(frozen=True)
class Share:
    category: str  # or MODEL
    label: str
    seconds: float
    share: float


def shares_of(summary: Summary) -> list[Share]:
    """The model, then the waits that are large enough to show, the largest first. Nothing if waits are unknown."""
    if summary.lost is None or summary.waiting_share is None:
        return []
    waits = [Share(name, category_label(name), lost, lost / summary.loop_s) for name, lost in summary.lost.items()]
    working = max(0.0, 1 - summary.waiting_share)
    shown = sorted((wait for wait in waits if wait.share >= SMALLEST_SHARE_SHOWN), key=lambda wait: -wait.share)
    return [Share(MODEL, MODEL, working * summary.loop_s, working), *shown]


def waiting(summary: Summary, of: str = "the time") -> str:
    """The headline."""
    if summary.waiting_share is None:
        return f"Waiting is unknown: unstall cannot time the {summary.device} device"
    return f"Waiting {percent(summary.waiting_share)} of {of}"


def lost_of_loop(summary: Summary) -> str:
    loop = duration(summary.loop_s)
    return f"a loop of {loop}" if summary.lost_s is None else f"{duration(summary.lost_s)} of {loop}"


def rates_of(summary: Summary) -> dict[str, float]:
    """What is known of steps, samples and tokens a second."""
    rates = {"steps": summary.steps_per_s, "samples": summary.samples_per_s, "tokens": summary.tokens_per_s}
    return {name: rate for name, rate in rates.items() if rate is not None}


def throughput(summary: Summary) -> str:
    return ", ".join(f"{figure(rate)} {name}/s" for name, rate in rates_of(summary).items())


def phase_label(category: str) -> str:
    """For the host's time in a bucket; `bucket_label` is for the time lost in it."""
    return category if Category[category] in MODEL_CATEGORIES else category_label(category)
