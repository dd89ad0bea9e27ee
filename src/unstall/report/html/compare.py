"""A comparison's page."""

from __future__ import annotations

import numpy as np

from unstall.report.blocks import blocks_of
from unstall.report.compare import comparison_text
from unstall.report.html.figures import Chart, Section, stacked_rows
from unstall.report.html.page import result_page
from unstall.report.shares import phase_label
from unstall.results.compare import Comparison
from unstall.timeline.codes import MODEL_CATEGORIES, Category
from unstall.wording import milliseconds


def comparison_page(comparison: Comparison) -> str:
    first, *rest = blocks_of(comparison_text(comparison))
    subject = " and ".join(
        side.runs[0] + ", ..." * (len(side.runs) > 1) for side in (comparison.before, comparison.after)
    )
    return result_page(first.title, subject, [first], [_ledgers(comparison)], rest)


def _ledgers(comparison: Comparison) -> Section:
    # The model's work comes first, so that both bars begin with what should not have changed.
    names = sorted(comparison.buckets, key=lambda name: Category[name] not in MODEL_CATEGORIES)
    times = np.array([[comparison.buckets[name].before_ms, comparison.buckets[name].after_ms] for name in names])
    shown = [
        (name, row) for name, row in zip(names, times, strict=True) if row.max() >= 0.002 * times.sum(axis=0).max()
    ]
    hover = ["<br>".join(f"{milliseconds(row[side])} {phase_label(name)}" for name, row in shown) for side in (0, 1)]
    parts = [(phase_label(name), name, row) for name, row in shown]
    chart = Chart("", stacked_rows(["before", "after"], parts, hover, ticksuffix=" ms"))
    return Section("ledgers", f"Where one {comparison.unit}'s time goes", "On the host. Shorter is faster.", [chart])
