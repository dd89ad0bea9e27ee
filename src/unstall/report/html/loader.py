"""A loader profile's page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.statistics import Distribution
from unstall.report.blocks import blocks_of
from unstall.report.html.figures import Chart, Section, ranking, stacked_rows, text
from unstall.report.html.page import result_page
from unstall.report.lines import code_of, place_of
from unstall.report.loader_profile import profile_text
from unstall.wording import milliseconds, percent

if TYPE_CHECKING:
    from unstall.experiments.loader.results import Level, LoaderProfile

MOST_ROWS = 12
_PERCENTILES = ("min", "p50", "p75", "p90", "p95", "p99", "max")


def loader_page(profile: LoaderProfile) -> str:
    first, *rest = blocks_of(profile_text(profile))
    times = [_percentiles("Waiting in next()", profile.batch_ms, "waiting")]
    times += [_percentiles(f"Making: {each.name}", each.make_ms, "series-4") for each in profile.levels if each.make_ms]
    costs = [chart for level in profile.levels for chart in _costs(level, len(profile.levels) > 1)]
    sections = [
        Section("batches", "Time for a batch", "From the quickest batch to the slowest.", times),
        Section("costs", "Where the making goes", "For one batch.", costs),
    ]
    titles = [each.title for each in profile.hazards] + [each.title for each in profile.findings or ()]
    verdict = [block for block in rest if any(title in block.title for title in titles)]
    details = [block for block in rest if block not in verdict]
    return result_page(first.title, profile.target, [first, *verdict], sections, details)


def _percentiles(title: str, spread: Distribution, colour: str) -> Chart:
    return Chart(title, ranking([(name, getattr(spread, name)) for name in _PERCENTILES], colour, milliseconds, " ms"))


def _costs(level: Level, is_named: bool) -> Iterator[Chart]:
    of = f" of {level.name}" if is_named else ""
    if lines := (level.lines or [])[:MOST_ROWS]:
        on_cpu, blocked = np.array([(line.on_cpu_ms, line.blocked_ms) for line in lines]).T
        hover = [text(place_of(line.where), code_of(line.where), percent(line.share)) for line in lines]
        parts = [("on CPU", "series-1", on_cpu), ("blocked", "series-2", blocked)]
        yield Chart(
            f"Lines{of}", stacked_rows([place_of(line.where) for line in lines], parts, hover, ticksuffix=" ms")
        )
    if transforms := sorted(level.transforms, key=lambda cost: -cost.batch_ms)[:MOST_ROWS]:
        rows = [(cost.name, cost.batch_ms) for cost in transforms]
        yield Chart(f"Transforms{of}", ranking(rows, "series-1", milliseconds, " ms"))
    if tags := level.tags[:MOST_ROWS]:
        rows = [(tag.name, tag.batch_ms.mean) for tag in tags]
        yield Chart(f"Batches{of} that hold each tag", ranking(rows, "series-1", milliseconds, " ms"))
