"""One loader's tables: its batches, workers, epochs, transforms and tags."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from unstall.analysis.loaders.summary import Boundary, LoaderSummary
from unstall.analysis.loaders.tags import TagCost
from unstall.analysis.loaders.transforms import TransformCost
from unstall.report import cells
from unstall.report.document import Cell, Paragraph, Part, Row, Section, Table, Tone
from unstall.report.labels import place_of
from unstall.wording import counted, duration, figure, milliseconds, size

EPOCHS_SHOWN = 10
WORKERS_SHOWN = 16
TAGS_SHOWN = 20
SMALLEST_SHARE_NAMED = 0.02


def loader_section(loader: LoaderSummary, show_rank: bool) -> Section:
    title = f"Loader {loader.name}" + (f", rank {loader.rank}" if show_rank else "")
    settings = ", ".join(f"{name}={value}" for name, value in loader.settings.items() if value is not None)
    lines = [Paragraph(line) for line in (settings, _loss(loader), *_batch(loader)) if line]
    tables = [_workers(loader), _epochs(loader), *content_costs(loader.transforms, loader.tags)]
    return Section(title + (f" ({place_of(loader.created_at)})" if loader.created_at else ""), [*lines, *tables])


def _loss(loader: LoaderSummary) -> str:
    batches = counted(loader.batches, "batch", "batches")
    if loader.is_inner:
        return f"{batches}, read by another loader or thread"
    if loader.lost_s is None or loader.lost_to is None:
        mean = milliseconds(loader.wait_ms.mean if loader.wait_ms else None)
        return f"{batches}; the host's mean wait for one: {mean}"
    named = [
        f"{name.replace('_', ' ')} {duration(lost)}"
        for name, lost in sorted(loader.lost_to.items(), key=lambda part: -part[1])
        if lost > SMALLEST_SHARE_NAMED * loader.lost_s
    ]
    return f"{batches}; {duration(loader.lost_s)} lost" + (f": {', '.join(named)}" if named else "")


def _batch(loader: LoaderSummary) -> Iterator[str]:
    batch = loader.batch
    if batch.fetch_ms is None:
        return
    yield (
        f"A batch: {figure(batch.samples)} samples, {counted(batch.tensors or 0, 'tensor')}, {size(batch.bytes)}; "
        f"sampler {milliseconds(batch.sampler_ms)}, fetch {milliseconds(batch.fetch_ms)} "
        f"(collate {milliseconds(batch.collate_ms)})"
        + (f", send {milliseconds(batch.send_ms)}, receive {milliseconds(batch.receive_ms)}" if loader.workers else "")
    )
    yield (
        f"In a fetch: on CPU {milliseconds(batch.on_cpu_ms)}, blocked {milliseconds(batch.blocked_ms)}, "
        f"waiting for a core {milliseconds(batch.waiting_for_core_ms)}"
    )
    if loader.slowest_samples:
        samples = (
            milliseconds(each.ms) + ("" if each.index is None else f" (index {each.index})")
            for each in loader.slowest_samples[:3]
        )
        yield f"Slowest samples: {', '.join(samples)}"


def _workers(loader: LoaderSummary) -> Table:
    rows: list[Row] = [
        (
            str(each.index),
            cells.amount(each.batches),
            *map(cells.duration, (each.on_cpu_s, each.blocked_s, each.waiting_for_core_s)),
        )
        for each in loader.workers[:WORKERS_SHOWN]
    ]
    return Table(["worker", "batches", "on CPU", "blocked", "waiting for a core"], rows)


def _epochs(loader: LoaderSummary) -> Table:
    def parts_of(boundary: Boundary) -> Iterator[Cell]:
        return map(cells.duration, vars(boundary).values())

    rows: list[Row] = [
        (
            str(each.number),
            cells.amount(each.batches),
            *map(cells.duration, (each.duration_s, each.lost_s)),
            *parts_of(each.boundary),
        )
        for each in loader.epochs[:EPOCHS_SHOWN]
    ]
    if loader.epoch_count > EPOCHS_SHOWN:
        rows.append((f"mean of {loader.epoch_count:,}", "", "", "", *parts_of(loader.mean_boundary)))
    boundary = ["iter()", "worker ready", "first batch", "refill", "tail", "teardown"]
    return Table(["epoch", "batches", "time", "lost", *boundary], rows)


def content_costs(transforms: list[TransformCost], tags: list[TagCost]) -> Iterator[Part]:
    for pipeline, members in itertools.groupby(transforms, lambda cost: cost.pipeline):
        rows: list[Row] = [
            (
                f"{'.'.join(map(str, cost.place))} {cost.name}",
                *map(cells.milliseconds, (cost.batch_ms, cost.sample_ms)),
                cells.percent(cost.share),
            )
            for cost in members
        ]
        yield Table([pipeline, "a batch", "a sample", "share"], rows)
    if tags:
        caption = "The time to fetch the batches that hold each tag, and what each one of it adds:"
        headers = ["tag", "batches", "count", "mean", "median", "min", "max", "own cost", "share"]
        yield from Table(headers, [_tag_row(tag) for tag in tags], caption).cut_to(TAGS_SHOWN)
        names: dict[str, list[str]] = {}
        for tag in tags[:TAGS_SHOWN]:
            if tag.note is not None:
                names.setdefault(tag.note, []).append(tag.name)
        yield from (Paragraph(f"Own cost of {', '.join(group)}: {note}", Tone.DIM) for note, group in names.items())


def _tag_row(tag: TagCost) -> Row:
    times, own = tag.batch_ms, cells.milliseconds(tag.own_ms)
    return [
        tag.name,
        *map(cells.amount, (tag.batches, tag.count)),
        *map(cells.milliseconds, (times.mean, times.p50, times.min, times.max)),
        own if tag.error_ms is None else Cell(f"{own} +/- {milliseconds(tag.error_ms)}", own.value),
        cells.percent(tag.share),
    ]
