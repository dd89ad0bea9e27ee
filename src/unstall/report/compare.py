"""A comparison as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import RenderableType

from unstall.report.console import heading, indented, plain, table
from unstall.report.failure import failure_headline
from unstall.results.compare import BucketChange, Comparison, Unmatched
from unstall.wording import counted, duration, figure, milliseconds, percent, speedup

SMALLEST_SHARE_SHOWN = 0.005
SMALLEST_DISTURBANCE_SHOWN = 0.03
_VERDICTS = {"faster": "Faster", "slower": "Slower", "same": "No change", "inconclusive": "Inconclusive"}
UNMATCHED = {
    Unmatched.DEVICE: "When the device finished the work is unknown, and it may be long after the host queued it.",
    Unmatched.NO_TRAINING: "One side trained and the other did not.",
    Unmatched.BATCH_SIZE: (
        "The runs took different numbers of steps, of sizes that were not seen, and one step and the whole run give "
        "opposite answers. Wrap the source of the batches in unstall.batches()."
    ),
    Unmatched.SAMPLE_SIZE: (
        "A sample is not the same size on both sides, and counting samples gives the opposite answer to counting "
        "their tokens or elements."
    ),
    Unmatched.LENGTH: (
        "The runs differ in length, and the part that they share gives the opposite answer to their later pace. "
        "Record the same amount of training on both sides."
    ),
}


def _comparison_headline(comparison: Comparison) -> str:
    if comparison.unmatched or comparison.speedup is None:
        return "Inconclusive: the two sides' training work cannot be matched"
    return f"{_VERDICTS[comparison.verdict]}: {speedup(comparison.speedup, comparison.low, comparison.high)}"


def comparison_text(comparison: Comparison) -> Iterator[RenderableType]:
    yield plain(_comparison_headline(comparison), "bold")
    if comparison.unmatched:
        yield indented(UNMATCHED[comparison.unmatched])
    elif comparison.verdict == "inconclusive":
        yield indented("The difference is within the noise: record longer runs, or several for each side in a folder.")
    if comparison.compared_work is not None:
        first = counted(comparison.compared_work, f"training {comparison.unit}")
        yield indented(f"The runs differ in length, so this compares the time for their first {first}.")
    if comparison.unit == "step" and not comparison.unmatched:
        yield indented("The size of a batch was not seen, so every training step is taken to be the same work.")
    for name, side in (("before", comparison.before), ("after", comparison.after)):
        if side.failure:
            yield indented(f"{name.capitalize()}: {failure_headline(side.failure)}.", style="red")
        if side.waiting_share is None:
            yield indented(f"Waiting is unknown {name}: unstall cannot time the {side.device} device.")
        if side.disturbed_share >= SMALLEST_DISTURBANCE_SHOWN:
            share = percent(side.disturbed_share)
            yield indented(f"Other programs or machines took {share} of the time {name}, which widens the interval.")
    yield ""
    headers = ["", f"{comparison.unit}s trained", f"{comparison.unit}s/s", "loop", "waiting", ""]
    yield table(headers, _side_rows(comparison), left=(0, 5))
    yield from heading(f"Host time for one training {comparison.unit}")
    yield table(["bucket", "before", "after", "change", "95% interval"], _bucket_rows(comparison))
    if rows := _finding_rows(comparison):
        yield from heading("Findings")
        yield table(["", ""], rows, left=(0, 1))
    if comparison.differences:
        yield from heading("What differs")
        yield table(["", "before", "after"], _difference_rows(comparison), left=(0, 1, 2))


def _side_rows(comparison: Comparison) -> list[list[str]]:
    return [
        [
            name,
            f"{side.work:,.0f}",
            figure(side.per_s),
            duration(side.loop_s),
            percent(side.waiting_share),
            _runs(side.runs),
        ]
        for name, side in (("before", comparison.before), ("after", comparison.after))
    ]


def _bucket_rows(comparison: Comparison) -> list[list[str]]:
    smallest = SMALLEST_SHARE_SHOWN * 1000 / min(comparison.before.per_s, comparison.after.per_s)
    return [
        [name, milliseconds(change.before_ms), milliseconds(change.after_ms), *_change_cells(change)]
        for name, change in comparison.buckets.items()
        if max(change.before_ms, change.after_ms) >= smallest
    ]


def _finding_rows(comparison: Comparison) -> list[list[str]]:
    groups = {"gone": comparison.findings_gone, "new": comparison.findings_new, "still": comparison.findings_kept}
    return [[name, f"{each.title} ({duration(each.lost_s)})"] for name, found in groups.items() for each in found]


def _difference_rows(comparison: Comparison) -> list[list[str]]:
    return [[each.name, each.before or "-", each.after or "-"] for each in comparison.differences]


def _runs(runs: list[str]) -> str:
    return runs[0] if len(runs) == 1 else counted(len(runs), "run")


def _change_cells(change: BucketChange) -> list[str]:
    is_clear = change.low_ms > 0 or change.high_ms < 0
    return [
        _signed(change.after_ms - change.before_ms) if is_clear else "unclear",
        f"{_signed(change.low_ms)} to {_signed(change.high_ms)}",
    ]


def _signed(value: float) -> str:
    return "+" * (value > 0) + milliseconds(value)
