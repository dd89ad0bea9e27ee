"""One loader's tables: its batches, workers and epochs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rich.console import RenderableType

from unstall.analysis.loaders.summary import Boundary, LoaderSummary
from unstall.analysis.loaders.tags import TagCost
from unstall.analysis.loaders.transforms import TransformCost
from unstall.report.console import heading, indented, rest_in_json, table
from unstall.report.lines import place_of
from unstall.wording import amount, counted, duration, figure, milliseconds, percent, size

EPOCHS_SHOWN = 10
WORKERS_SHOWN = 16
TAGS_SHOWN = 20


def loader_details(loader: LoaderSummary, show_rank: bool) -> Iterator[RenderableType]:
    title = f"Loader {loader.name}" + (f", rank {loader.rank}" if show_rank else "")
    yield from heading(title + (f" ({place_of(loader.created_at)})" if loader.created_at else ""))
    if loader.settings:
        yield indented(", ".join(f"{name}={value}" for name, value in loader.settings.items() if value is not None))
    pulled = counted(loader.batches, "batch", "batches")
    if loader.is_inner:
        yield indented(f"{pulled}, pulled by another loader or thread")
    elif loader.lost_s is None or loader.lost_to is None:
        yield indented(
            f"{pulled}; the host's mean wait for one: {milliseconds(loader.wait_ms.mean if loader.wait_ms else None)}"
        )
    else:
        parts = sorted(loader.lost_to.items(), key=lambda part: -part[1])
        named = [f"{name.replace('_', ' ')} {duration(lost)}" for name, lost in parts if lost > 0.02 * loader.lost_s]
        yield indented(f"{pulled}; {duration(loader.lost_s)} lost" + (f": {', '.join(named)}" if named else ""))
    yield from _batch(loader)
    if loader.workers:
        rows = [
            (
                str(each.index),
                f"{each.batches:,}",
                *map(duration, (each.on_cpu_s, each.blocked_s, each.waiting_for_core_s)),
            )
            for each in loader.workers[:WORKERS_SHOWN]
        ]
        yield table(["worker", "batches", "on CPU", "blocked", "waiting for a core"], rows)
    yield _epochs(loader)
    yield from content_costs(loader.transforms, loader.tags)


def content_costs(transforms: list[TransformCost], tags: list[TagCost]) -> Iterator[RenderableType]:
    for pipeline, members in itertools.groupby(transforms, lambda cost: cost.pipeline):
        rows = [
            (
                f"{'.'.join(map(str, cost.place))} {cost.name}",
                *map(milliseconds, (cost.batch_ms, cost.sample_ms)),
                percent(cost.share),
            )
            for cost in members
        ]
        yield ""
        yield table([pipeline, "a batch", "a sample", "share"], rows)
    if tags:
        yield ""
        yield indented("The time to make the batches that hold each tag, and what each one of it adds:", style="dim")
        headers = ["tag", "batches", "count", "mean", "median", "min", "max", "own cost", "share"]
        yield table(headers, map(_tag_cells, tags[:TAGS_SHOWN]))
        names: dict[str | None, list[str]] = {}
        for tag in tags[:TAGS_SHOWN]:
            names.setdefault(tag.note, []).append(tag.name)
        for note, group in names.items():
            if note is not None:
                yield indented(f"Own cost of {', '.join(group)}: {note}", style="dim")
        yield from rest_in_json(len(tags), TAGS_SHOWN)


def _tag_cells(tag: TagCost) -> list[str]:
    times = tag.batch_ms
    return [
        tag.name,
        f"{tag.batches:,}",
        amount(tag.count),
        *map(milliseconds, (times.mean, times.p50, times.min, times.max)),
        milliseconds(tag.own_ms) + ("" if tag.error_ms is None else f" +/- {milliseconds(tag.error_ms)}"),
        percent(tag.share),
    ]


def _batch(loader: LoaderSummary) -> Iterator[RenderableType]:
    batch = loader.batch
    if batch.fetch_ms is None:
        return
    yield indented(
        f"A batch: {figure(batch.samples)} samples, {counted(batch.tensors or 0, 'tensor')}, {size(batch.bytes)}; "
        f"sampler {milliseconds(batch.sampler_ms)}, fetch {milliseconds(batch.fetch_ms)} "
        f"(collate {milliseconds(batch.collate_ms)})"
        + (f", send {milliseconds(batch.send_ms)}, receive {milliseconds(batch.receive_ms)}" if loader.workers else "")
    )
    yield indented(
        f"In a fetch: on CPU {milliseconds(batch.on_cpu_ms)}, blocked {milliseconds(batch.blocked_ms)}, "
        f"waiting for a core {milliseconds(batch.waiting_for_core_ms)}"
    )
    if loader.slowest_samples:
        samples = (
            milliseconds(each.ms) + ("" if each.index is None else f" (index {each.index})")
            for each in loader.slowest_samples[:3]
        )
        yield indented(f"Slowest samples: {', '.join(samples)}")


def _epochs(loader: LoaderSummary) -> RenderableType:
    def cells(boundary: Boundary) -> list[str]:
        return [duration(seconds) for seconds in vars(boundary).values()]

    rows = [
        (str(each.number), f"{each.batches:,}", duration(each.duration_s), duration(each.lost_s), *cells(each.boundary))
        for each in loader.epochs[:EPOCHS_SHOWN]
    ]
    if loader.epoch_count > EPOCHS_SHOWN:
        rows.append((f"mean of {loader.epoch_count:,}", "", "", "", *cells(loader.mean_boundary)))
    boundary = ["iter()", "worker ready", "first batch", "refill", "tail", "teardown"]
    return table(["epoch", "batches", "time", "lost", *boundary], rows)
