"""`unstall loader`, as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from rich.console import RenderableType

from unstall.analysis.statistics import Distribution
from unstall.report.console import heading, indented, plain, show, table
from unstall.report.counter_details import counter_details
from unstall.report.device_details import gpu_details, trace_details
from unstall.report.findings import findings, hazards
from unstall.report.lines import code_of, place_of
from unstall.report.loader_details import content_costs
from unstall.wording import amount, counted, duration, figure, milliseconds, percent, size

if TYPE_CHECKING:
    from unstall.experiments.loader.results import Level, LoaderProfile, Outliers, SlowBatch

LINES_SHOWN = 5
OUTLIERS_SHOWN = 5
INDICES_SHOWN = 8
SMALLEST_SHARE_SHOWN = 0.02
_FIGURES = ("mean", "std", "min", "p50", "p75", "p90", "p95", "p99", "max")
_HEADERS = ["", *("median" if name == "p50" else name for name in _FIGURES)]


def print_profile(profile: LoaderProfile, file: IO[str]) -> None:
    show(file, profile_text(profile))


def profile_text(profile: LoaderProfile) -> Iterator[RenderableType]:
    yield from _headline(profile)
    yield ""
    rows = [("batch time", *_cells(profile.batch_ms, milliseconds))]
    counts = {"tokens a batch": profile.tokens_per_batch, "sequence length": profile.sequence_length}
    rows += [(name, *_cells(values, amount)) for name, values in counts.items() if values]
    yield table(_HEADERS, rows)
    if profile.tokens_per_s is not None:
        reason = " (the batches have no attention_mask)" if profile.padding_share is None else ""
        yield indented(f"Padding: {percent(profile.padding_share)}{reason}")
    if len(profile.levels) > 1:
        yield from _chain(profile.levels)
    for level in profile.levels:
        yield from _level(level, is_outermost=level is profile.levels[0])
    yield from counter_details(profile.report)
    for gpu in profile.gpus:
        yield from heading(f"{gpu.model} while loading ({gpu.uuid})")
        yield from gpu_details(gpu)
    if profile.report.trace is not None:
        yield from trace_details(profile.report.trace, profile.report.run)
    if profile.findings is not None:
        yield from findings(profile.report, in_full=False)
    yield from hazards(profile.report)
    if profile.notes or profile.run:
        yield ""
    yield from (plain(f"Note: {note}", "dim") for note in profile.notes)
    if profile.run:
        yield plain(f"The recording is in {profile.run}", "dim")


def _headline(profile: LoaderProfile) -> Iterator[RenderableType]:
    counts = {"batches": profile.batches_per_s, "samples": profile.samples_per_s, "tokens": profile.tokens_per_s}
    rates = [f"{figure(rate)} {name}/s" for name, rate in counts.items() if rate is not None]
    rates += [f"{size(profile.bytes_per_s)}/s"] if profile.bytes_per_s else []
    yield plain(f"{profile.name}: {', '.join(rates)}", "bold")
    if profile.utilization is not None:
        yield plain(f"With a {profile.step_ms:g} ms step: {percent(profile.utilization)} utilisation", "bold")
    yield plain(
        f"{_batches(profile.batches)} in {duration(profile.wall_s)}, after {profile.warmup_batches:,} of warm-up in "
        f"{duration(profile.warmup_s)}; construction {duration(profile.construction_s)}, "
        f"first batch {duration(profile.first_batch_s)}; seed {'not set' if profile.seed is None else profile.seed}",
        "dim",
    )
    given = _batches(profile.warmup_batches + profile.batches)
    if profile.error is not None:
        yield plain(f"The loader failed after {given}: {profile.error}", "red")
    elif profile.ended_early:
        measured = f"{profile.batches:,} of {profile.requested_batches:,}"
        yield plain(f"The loader ended early, after {given}, so {measured} were measured.", "yellow")


def _chain(levels: list[Level]) -> Iterator[RenderableType]:
    yield from heading("Levels, from the outside in")
    rows = [
        (
            level.name,
            str(level.settings.get("num_workers", "-")),
            f"{level.batches:,}",
            *map(figure, (level.batches_per_s, level.samples_per_s)),
            *map(milliseconds, (level.wait_ms.mean, level.make_ms.mean if level.make_ms else None, level.own_ms)),
        )
        for level in levels
    ]
    yield table(["loader", "workers", "batches", "batches/s", "samples/s", "wait", "making", "its own"], rows)


def _level(level: Level, is_outermost: bool) -> Iterator[RenderableType]:
    yield from heading(f"Loader {level.name}" + (f" ({place_of(level.created_at)})" if level.created_at else ""))
    settings = [
        f"{name}={value}" + (" (set)" if name in level.overrides else "")
        for name, value in level.settings.items()
        if value is not None
    ]
    if settings:
        yield indented(", ".join(settings))
    times = {"wait for a batch": None if is_outermost else level.wait_ms, "making a batch": level.make_ms}
    if any(times.values()):
        yield table(_HEADERS, [(name, *_cells(values, milliseconds)) for name, values in times.items() if values])
    if level.collate_ms is not None and level.make_ms is not None:
        share = percent(level.collate_ms / level.make_ms.mean)
        yield indented(f"Collation: {milliseconds(level.collate_ms)} a batch, {share} of the making")
    if level.outliers is not None:
        yield from _outliers(level.outliers)
    yield from content_costs(level.transforms, level.tags)
    rows = [
        (percent(line.share), *map(milliseconds, (line.on_cpu_ms, line.blocked_ms)), place, code_of(line.where))
        for line in (level.lines or [])[:LINES_SHOWN]
        if line.share >= SMALLEST_SHARE_SHOWN and (place := place_of(line.where))
    ]
    if rows:
        yield ""
        yield table(["share", "on CPU", "blocked", "hottest lines", ""], rows, left=(3, 4))
    elif level.lines is None and level.make_ms is not None:
        yield indented("Hottest lines: too little time to sample; raise --batches", style="dim")


def _outliers(outliers: Outliers) -> Iterator[RenderableType]:
    threshold = milliseconds(outliers.threshold_ms)
    if not outliers.count:
        yield indented(f"Outliers: none over {threshold}")
        return
    yield indented(
        f"Outliers: {outliers.count:,} over {threshold} ({percent(outliers.share)} of batches, "
        f"{percent(outliers.time_share)} of the making), {milliseconds(outliers.mean_ms)} on average"
    )
    for batch in outliers.slowest[:OUTLIERS_SHOWN]:
        yield indented(f"batch {batch.number}: {milliseconds(batch.ms)}{_culprit(batch)}", 4)


def _culprit(batch: SlowBatch) -> str:
    indices = ", ".join(map(str, batch.samples[:INDICES_SHOWN])) + (", ..." if batch.samples[INDICES_SHOWN:] else "")
    if batch.slowest_sample_ms is not None:
        sample = f"its slowest sample, {indices}," if indices else "its slowest sample"
        return f"; {sample} took {milliseconds(batch.slowest_sample_ms)}"
    return f"; it holds {'samples' if batch.samples[1:] else 'sample'} {indices}" if indices else ""


def _cells(values: Distribution, word: Callable[[float], str]) -> list[str]:
    return [word(getattr(values, name)) for name in _FIGURES]


def _batches(count: int) -> str:
    return counted(count, "batch", "batches")
