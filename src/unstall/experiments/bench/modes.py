"""Each mode, built from the same parts that users adopt."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from unstall import wording
from unstall.errors import UnstallError
from unstall.experiments.bench import resources
from unstall.experiments.bench.results import split_mode
from unstall.experiments.bench.source import Epochs, Source
from unstall.experiments.harness.loaders import stop_iterator
from unstall.pipeline import DecodeCache, Prefetch, RayLoader, UncacheableSample, ray_start
from unstall.pipeline.cache import RandomSampleWarning

# The model, the workers and the checkpoints need the rest.
_USABLE_SHARE = 0.8


class CannotApply(UnstallError):
    pass


@dataclass(frozen=True)
class Bench:
    source: Source
    folder: Path
    decoded_bytes: int
    """Of the whole dataset, as far as it is known."""


@dataclass(frozen=True)
class Pipeline:
    batches: Iterable[Any]
    before_epoch: Callable[[], None] = lambda: None
    """It is not timed."""
    disk_bytes: Callable[[], int] = lambda: 0
    sharded: bool = False


def open_mode(name: str, bench: Bench) -> AbstractContextManager[Pipeline]:
    kind, number = split_mode(name)
    return _NUMBERED[kind](bench, number) if number else _PLAIN[kind](bench)


@contextlib.contextmanager
def _eager(bench: Bench) -> Iterator[Pipeline]:
    _require_room(bench, resources.available_memory(), "memory")
    source = bench.source
    if source.plan is None:
        yield Pipeline(list(source.lazy()))
        return
    # Collation stays in the loop, as it must if each epoch is to be shuffled.
    decoded: Any = list(source.rebuild(collate_fn=lambda samples: samples, pin_memory=False))
    loader = source.loader
    yield Pipeline(DataLoader(decoded, batch_size=None, collate_fn=loader.collate_fn, pin_memory=loader.pin_memory))


@contextlib.contextmanager
def _lazy(bench: Bench) -> Iterator[Pipeline]:
    yield Pipeline(bench.source.lazy())


@contextlib.contextmanager
def _prefetch(bench: Bench, depth: int) -> Iterator[Pipeline]:
    with Prefetch(bench.source.lazy(), depth) as batches:
        yield Pipeline(batches)


@contextlib.contextmanager
def _workers(bench: Bench, count: int) -> Iterator[Pipeline]:
    if bench.source.loader is None:
        raise CannotApply("Workers need a DataLoader, and the target is another kind of iterable.")
    loader = bench.source.rebuild(count)
    try:
        yield Pipeline(bench.source.cut(loader), sharded=bench.source.plan is None)
    finally:
        stop_iterator(loader, loader._iterator)


@contextlib.contextmanager
def _cached_first(bench: Bench) -> Iterator[Pipeline]:
    with _cache_opener(bench) as open_cache:
        cache = open_cache()

        def empty_the_cache() -> None:
            nonlocal cache
            cache.path.unlink(missing_ok=True)
            cache = open_cache()

        epochs = Epochs(lambda: bench.source.rebuild(dataset=cache), bench.source.limit)
        yield Pipeline(epochs, empty_the_cache, lambda: cache.stats().disk_bytes)


@contextlib.contextmanager
def _cached_later(bench: Bench) -> Iterator[Pipeline]:
    with _cache_opener(bench) as open_cache:
        wanted = set(map(operator.index, bench.source.indices()))
        filling = open_cache()
        for index in wanted:
            filling[index]
        cache = open_cache()
        if cache.stats().cached < len(wanted):
            raise CannotApply(f"The cache did not fit in {bench.folder.parent}. Name another place with --folder.")
        yield Pipeline(bench.source.rebuild(dataset=cache), disk_bytes=lambda: cache.stats().disk_bytes)


@contextlib.contextmanager
def _cache_opener(bench: Bench) -> Iterator[Callable[[], DecodeCache]]:
    _require_indices(bench, "A cache")
    if not all(hasattr(index, "__index__") and not getattr(index, "ndim", 0) for index in bench.source.indices()):
        raise CannotApply("A cache needs a dataset that is indexed by whole numbers.")
    _require_room(bench, shutil.disk_usage(bench.folder).free, f"the disk of {bench.folder.parent} (see --folder)")
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RandomSampleWarning)
        try:
            yield functools.partial(DecodeCache, bench.source.loader.dataset, folder, key="bench")
        except (UncacheableSample, RandomSampleWarning) as refusal:
            raise CannotApply(str(refusal)) from refusal


@contextlib.contextmanager
def _ray(bench: Bench) -> Iterator[Pipeline]:
    _require_indices(bench, "Ray")
    try:
        ray_start.import_ray()
    except UnstallError as absence:
        raise CannotApply(str(absence)) from absence
    disconnect = ray_start.connect()
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # It reports every epoch, and errors reach us anyway.
    try:
        yield Pipeline(RayLoader(bench.source.rebuild()))
    finally:
        disconnect()


def _require_indices(bench: Bench, subject: str) -> None:
    if bench.source.plan is None:
        found = "is not a DataLoader" if bench.source.loader is None else "has an iterable dataset"
        raise CannotApply(f"{subject} needs a map-style dataset, and the target {found}.")


def _require_room(bench: Bench, free: int | None, place: str) -> None:
    if free is not None and bench.decoded_bytes > _USABLE_SHARE * free:
        raise CannotApply(
            f"Too big for {place}: about {wording.size(bench.decoded_bytes)} decoded, with {wording.size(free)} free."
        )


_PLAIN = {"eager": _eager, "lazy": _lazy, "cached_first": _cached_first, "cached_later": _cached_later, "ray": _ray}
_NUMBERED = {"prefetch": _prefetch, "workers": _workers}
