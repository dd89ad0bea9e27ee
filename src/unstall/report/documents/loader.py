"""A loader that was profiled alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from unstall.analysis.statistics import Distribution
from unstall.report import cells
from unstall.report.charts.figures import ranking, stacked_rows, text
from unstall.report.document import (
    Cell,
    Chart,
    ChartGroup,
    Document,
    Headline,
    Paragraph,
    Part,
    Row,
    Section,
    Source,
    Table,
    Tone,
)
from unstall.report.labels import code_of, place_of, source_line
from unstall.report.sections.counters import counter_sections
from unstall.report.sections.devices import gpu_table, operator_section
from unstall.report.sections.findings import findings, hazards
from unstall.report.sections.loaders import content_costs
from unstall.wording import counted, duration, figure, milliseconds, percent, size

if TYPE_CHECKING:
    from unstall.experiments.loader.results import BusyLine, Level, LoaderProfile, Outliers, SlowBatch

LINES_SHOWN = 5
OUTLIERS_SHOWN = 5
INDICES_SHOWN = 8
SMALLEST_SHARE_SHOWN = 0.02
MOST_BARS = 12
_WHEN_BLOCKED = "more workers overlap the waiting, even beyond the number of cores. `unstall tune` finds how many."
_WHEN_ON_CPU = "make that line cheaper, cache its result, or add workers. `unstall bench` compares those ways."
_PERCENTILES = ("min", "p50", "p75", "p90", "p95", "p99", "max")
_FIGURES = ("mean", "std", "min", "p50", "p75", "p90", "p95", "p99", "max")
_HEADERS = ["", *("median" if name == "p50" else name for name in _FIGURES)]


def profile_document(profile: LoaderProfile) -> Document:
    found = [] if profile.findings is None else findings(profile.report, in_full=False)
    recording = [Paragraph(f"The recording is in {profile.run}", Tone.DIM)] if profile.run else []
    return Document(
        _headline(profile),
        profile.target,
        lead=list(_conditions(profile)),
        summary=[*_hottest_line(profile), *_batch_figures(profile)],
        verdict=[*found, *hazards(profile.report), *([] if profile.findings else _next_step(profile))],
        notes=[*(Paragraph(note, Tone.DIM, "Note") for note in profile.notes), *recording],
        charts=lambda: _charts(profile),
        details=list(_details(profile)),
        ends_with_verdict=True,
    )


def _headline(profile: LoaderProfile) -> Headline:
    counts = {"batches": profile.batches_per_s, "samples": profile.samples_per_s, "tokens": profile.tokens_per_s}
    rates = [f"{figure(rate)} {name}/s" for name, rate in counts.items() if rate is not None]
    rates += [f"{size(profile.bytes_per_s)}/s"] if profile.bytes_per_s else []
    return Headline(f"{profile.name}: {', '.join(rates)}")


def _conditions(profile: LoaderProfile) -> Iterator[Paragraph]:
    if profile.utilization is not None:
        yield Paragraph(f"With a {profile.step_ms:g} ms step: {percent(profile.utilization)} utilisation", Tone.STRONG)
    yield Paragraph(
        f"{_batches(profile.batches)} in {duration(profile.wall_s)}, after {profile.warmup_batches:,} of warm-up in "
        f"{duration(profile.warmup_s)}; construction {duration(profile.construction_s)}, "
        f"first batch {duration(profile.first_batch_s)}; seed {'not set' if profile.seed is None else profile.seed}",
        Tone.DIM,
    )
    given = _batches(profile.warmup_batches + profile.batches)
    if profile.error is not None:
        yield Paragraph(f"The loader failed after {given}: {profile.error}", Tone.ERROR)
    elif profile.ended_early:
        measured = f"{profile.batches:,} of {profile.requested_batches:,}"
        yield Paragraph(f"The loader ended early, after {given}, so {measured} were measured.", Tone.WARNING)


def _costliest(profile: LoaderProfile) -> tuple[Level, BusyLine] | None:
    """Of the level that does the most work itself."""
    level = max(profile.levels, key=lambda each: each.own_ms or 0, default=None)
    return (level, level.lines[0]) if level and level.lines else None


def _hottest_line(profile: LoaderProfile) -> Iterator[Part]:
    if costliest := _costliest(profile):
        level, line = costliest
        doing = "blocked" if line.blocked_ms > line.on_cpu_ms else "on CPU"
        of = f" of {level.name}" * (len(profile.levels) > 1)
        yield Paragraph(f"{percent(line.share)} of the fetch time{of} is at this line, mostly {doing}:", Tone.STRONG)
        yield Source(source_line(line.where))


def _next_step(profile: LoaderProfile) -> list[Section]:
    parts = []
    if profile.utilization is None:
        pace = (
            f"It keeps up with a step of {milliseconds(profile.batch_ms.mean)} or more, if loading overlaps the step."
        )
        parts.append(Paragraph(f"{pace} Add --step-ms with your own step's length to get findings and their gains."))
    if costliest := _costliest(profile):
        is_blocked = costliest[1].blocked_ms > costliest[1].on_cpu_ms
        advice = _WHEN_BLOCKED if is_blocked else _WHEN_ON_CPU
        parts.append(Paragraph(advice, Tone.ADVICE, "To make it faster"))
    return [Section("Next", parts, id="next")] if parts else []


def _batch_figures(profile: LoaderProfile) -> Iterator[Part]:
    counts = {"tokens a batch": profile.tokens_per_batch, "sequence length": profile.sequence_length}
    rows = [_row(name, values, cells.amount) for name, values in counts.items() if values]
    yield Table(_HEADERS, [_row("batch time", profile.batch_ms, cells.milliseconds), *rows])
    if profile.tokens_per_s is not None:
        reason = " (the batches have no attention_mask)" if profile.padding_share is None else ""
        yield Paragraph(f"Padding: {percent(profile.padding_share)}{reason}")


def _details(profile: LoaderProfile) -> Iterator[Section]:
    if len(profile.levels) > 1:
        yield Section("Levels, from the outside in", [_chain(profile.levels)])
    for level in profile.levels:
        title = f"Loader {level.name}" + (f" ({place_of(level.created_at)})" if level.created_at else "")
        yield Section(title, list(_level(level, is_outermost=level is profile.levels[0])))
    yield from counter_sections(profile.report)
    yield from (Section(f"{gpu.model} while loading ({gpu.uuid})", [gpu_table(gpu)]) for gpu in profile.gpus)
    if profile.report.trace is not None:
        yield operator_section(profile.report.trace, profile.report.run)


def _chain(levels: list[Level]) -> Table:
    rows: list[Row] = [
        (
            level.name,
            cells.setting(level.settings.get("num_workers")),
            cells.amount(level.batches),
            *map(cells.figure, (level.batches_per_s, level.samples_per_s)),
            *map(cells.milliseconds, (level.wait_ms.mean, level.make_ms.mean if level.make_ms else None, level.own_ms)),
        )
        for level in levels
    ]
    return Table(["loader", "workers", "batches", "batches/s", "samples/s", "wait", "fetch", "its own"], rows)


def _level(level: Level, is_outermost: bool) -> Iterator[Part]:
    settings = [
        f"{name}={value}" + (" (set)" if name in level.overrides else "")
        for name, value in level.settings.items()
        if value is not None
    ]
    times = {"wait for a batch": None if is_outermost else level.wait_ms, "fetching a batch": level.make_ms}
    spreads = [_row(name, values, cells.milliseconds) for name, values in times.items() if values]
    yield Table(_HEADERS, spreads, ", ".join(settings))
    if level.collate_ms is not None and level.make_ms is not None:
        share = percent(level.collate_ms / level.make_ms.mean)
        yield Paragraph(f"Collation: {milliseconds(level.collate_ms)} a batch, {share} of the fetch time")
    if level.outliers is not None:
        yield from map(Paragraph, _outliers(level.outliers))
    yield from content_costs(level.transforms, level.tags)
    rows: list[Row] = [
        (
            cells.percent(line.share),
            *map(cells.milliseconds, (line.on_cpu_ms, line.blocked_ms)),
            *(place_of(line.where), code_of(line.where)),
        )
        for line in (level.lines or [])[:LINES_SHOWN]
        if line.share >= SMALLEST_SHARE_SHOWN
    ]
    yield Table(["share", "on CPU", "blocked", "hottest lines", ""], rows)
    if level.lines is None and level.make_ms is not None:
        yield Paragraph("Hottest lines: too little time to sample; raise --batches", Tone.DIM)


def _outliers(outliers: Outliers) -> Iterator[str]:
    threshold = milliseconds(outliers.threshold_ms)
    if not outliers.count:
        yield (f"Outliers: none over {threshold}")
        return
    yield (
        f"Outliers: {outliers.count:,} over {threshold} ({percent(outliers.share)} of batches, "
        f"{percent(outliers.time_share)} of the fetch time), {milliseconds(outliers.mean_ms)} on average"
    )
    for batch in outliers.slowest[:OUTLIERS_SHOWN]:
        yield (f"  batch {batch.number}: {milliseconds(batch.ms)}{_culprit(batch)}")


def _culprit(batch: SlowBatch) -> str:
    indices = ", ".join(map(str, batch.samples[:INDICES_SHOWN])) + (", ..." if batch.samples[INDICES_SHOWN:] else "")
    if batch.slowest_sample_ms is not None:
        sample = f"its slowest sample, {indices}," if indices else "its slowest sample"
        return f"; {sample} took {milliseconds(batch.slowest_sample_ms)}"
    return f"; it holds {'samples' if batch.samples[1:] else 'sample'} {indices}" if indices else ""


def _row(name: str, values: Distribution, cell: Callable[[float], Cell]) -> Row:
    return (name, *(cell(getattr(values, each)) for each in _FIGURES))


def _batches(count: int) -> str:
    return counted(count, "batch", "batches")


def _charts(profile: LoaderProfile) -> list[ChartGroup]:
    times = [_percentiles("Waiting in next()", profile.batch_ms, "waiting")]
    times += [_percentiles(f"Fetch: {each.name}", each.make_ms, "series-4") for each in profile.levels if each.make_ms]
    costs = [chart for level in profile.levels for chart in _costs(level, len(profile.levels) > 1)]
    return [
        ChartGroup("batches", "Time for a batch", "From the quickest batch to the slowest.", times),
        ChartGroup("costs", "Where the fetch time goes", "For one batch.", costs),
    ]


def _percentiles(title: str, spread: Distribution, colour: str) -> Chart:
    return Chart(title, ranking([(name, getattr(spread, name)) for name in _PERCENTILES], colour, milliseconds, " ms"))


def _costs(level: Level, is_named: bool) -> Iterator[Chart]:
    of = f" of {level.name}" if is_named else ""
    if lines := (level.lines or [])[:MOST_BARS]:
        on_cpu, blocked = np.array([(line.on_cpu_ms, line.blocked_ms) for line in lines]).T
        hover = [text(place_of(line.where), code_of(line.where), percent(line.share)) for line in lines]
        parts = [("on CPU", "series-1", on_cpu), ("blocked", "series-2", blocked)]
        yield Chart(
            f"Lines{of}", stacked_rows([place_of(line.where) for line in lines], parts, hover, ticksuffix=" ms")
        )
    if transforms := sorted(level.transforms, key=lambda cost: -cost.batch_ms)[:MOST_BARS]:
        rows = [(cost.name, cost.batch_ms) for cost in transforms]
        yield Chart(f"Transforms{of}", ranking(rows, "series-1", milliseconds, " ms"))
    if tags := level.tags[:MOST_BARS]:
        rows = [(tag.name, tag.batch_ms.mean) for tag in tags]
        yield Chart(f"Batches{of} that hold each tag", ranking(rows, "series-1", milliseconds, " ms"))
