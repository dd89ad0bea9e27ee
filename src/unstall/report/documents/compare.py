"""Two runs side by side."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.report import cells
from unstall.report.charts.figures import stacked_rows
from unstall.report.document import Cell, Chart, ChartGroup, Document, Headline, Paragraph, Row, Section, Table, Tone
from unstall.report.labels import phase_label
from unstall.report.sections.failures import failure_headline
from unstall.results.compare import CategoryChange, Comparison, Unmatched
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.wording import counted, duration, milliseconds, percent, speedup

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


def comparison_document(comparison: Comparison) -> Document:
    sides = comparison.before, comparison.after
    return Document(
        _headline(comparison),
        " and ".join(side.runs[0] + ", ..." * (len(side.runs) > 1) for side in sides),
        summary=[*_caveats(comparison), _sides(comparison)],
        verdict=list(_changes(comparison)),
        charts=lambda: [_time_chart(comparison)],
        details=[Section(f"Host time for one training {comparison.unit}", [_host_time(comparison)])],
        ends_with_verdict=True,
    )


def _headline(comparison: Comparison) -> Headline:
    if comparison.unmatched or comparison.speedup is None:
        return Headline("Inconclusive: the two sides' training work cannot be matched")
    figures = speedup(comparison.speedup, comparison.low, comparison.high)
    return Headline(f"{_VERDICTS[comparison.verdict]}: {figures}", figures, is_alarming=comparison.verdict == "slower")


def _caveats(comparison: Comparison) -> Iterator[Paragraph]:
    if comparison.unmatched:
        yield Paragraph(UNMATCHED[comparison.unmatched])
    elif comparison.verdict == "inconclusive":
        yield Paragraph("The difference is within the noise: record longer runs, or several for each side in a folder.")
    if comparison.compared_work is not None:
        first = counted(comparison.compared_work, f"training {comparison.unit}")
        yield Paragraph(f"The runs differ in length, so this compares the time for their first {first}.")
    if comparison.unit == "step" and not comparison.unmatched:
        yield Paragraph("The size of a batch was not seen, so every training step is taken to be the same work.")
    for name, side in (("before", comparison.before), ("after", comparison.after)):
        if side.failure:
            yield Paragraph(f"{name.capitalize()}: {failure_headline(side.failure)}.", Tone.ERROR)
        if side.waiting_share is None:
            yield Paragraph(f"Waiting is unknown {name}: unstall cannot time the {side.device} device.")
        if side.disturbed_share >= SMALLEST_DISTURBANCE_SHOWN:
            share = percent(side.disturbed_share)
            yield Paragraph(f"Other programs or machines took {share} of the time {name}, which widens the interval.")


def _sides(comparison: Comparison) -> Table:
    rows = [
        (
            name,
            cells.amount(round(side.work)),
            cells.figure(side.per_s),
            cells.duration(side.loop_s),
            cells.percent(side.waiting_share),
            side.runs[0] if len(side.runs) == 1 else counted(len(side.runs), "run"),
        )
        for name, side in (("before", comparison.before), ("after", comparison.after))
    ]
    return Table(["", f"{comparison.unit}s trained", f"{comparison.unit}s/s", "loop", "waiting", ""], rows)


def _changes(comparison: Comparison) -> Iterator[Section]:
    if comparison.differences:
        lines = [
            Paragraph(f"{each.before or '-'} -> {each.after or '-'}", label=each.name)
            for each in comparison.differences
        ]
        yield Section("What differs", lines, id="differences")
    groups = {"gone": comparison.findings_gone, "new": comparison.findings_new, "still": comparison.findings_kept}
    if rows := [(name, f"{each.title} ({duration(each.lost_s)})") for name, found in groups.items() for each in found]:
        yield Section("Findings", [Table(["", ""], rows)])


def _host_time(comparison: Comparison) -> Table:
    smallest = SMALLEST_SHARE_SHOWN * 1000 / min(comparison.before.per_s, comparison.after.per_s)
    rows: list[Row] = [
        (name, *map(cells.milliseconds, (change.before_ms, change.after_ms)), *_change_cells(change))
        for name, change in comparison.buckets.items()
        if max(change.before_ms, change.after_ms) >= smallest
    ]
    return Table(["category", "before", "after", "change", "95% interval"], rows)


def _change_cells(change: CategoryChange) -> tuple[Cell, Cell]:
    difference, is_clear = change.after_ms - change.before_ms, change.low_ms > 0 or change.high_ms < 0
    return (
        Cell(_signed(difference), difference / 1000) if is_clear else Cell("unclear"),
        Cell(f"{_signed(change.low_ms)} to {_signed(change.high_ms)}", change.low_ms / 1000),
    )


def _signed(value: float) -> str:
    return "+" * (value > 0) + milliseconds(value)


def _time_chart(comparison: Comparison) -> ChartGroup:
    # The model's work comes first, so that both bars begin with what should not have changed.
    names = sorted(comparison.buckets, key=lambda name: Category[name] not in MODEL_CATEGORIES)
    times = np.array([[comparison.buckets[name].before_ms, comparison.buckets[name].after_ms] for name in names])
    shown = [
        (name, row) for name, row in zip(names, times, strict=True) if row.max() >= 0.002 * times.sum(axis=0).max()
    ]
    hover = ["<br>".join(f"{milliseconds(row[side])} {phase_label(name)}" for name, row in shown) for side in (0, 1)]
    parts = [(phase_label(name), name, row) for name, row in shown]
    chart = Chart("", stacked_rows(["before", "after"], parts, hover, ticksuffix=" ms"))
    return ChartGroup("time", f"Where one {comparison.unit}'s time goes", "On the host. Shorter is faster.", [chart])
