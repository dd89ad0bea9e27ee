"""The making of each batch, in a worker or in the process that pulls."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from time import monotonic_ns, process_time_ns, thread_time_ns
from typing import Any

from unstall.capture import batches
from unstall.capture.guard import Arguments, Keywords, Probe
from unstall.capture.recorder import Recorder
from unstall.capture.track import Track
from unstall.store.tables import BATCHES, FETCHERS, UNKNOWN, Outcome, Stage

FINGERPRINTED_BATCHES = 16
_LARGEST_INDEX = 2**63


class _Fetch:
    """One fetch. While it lasts, this stands in for the fetcher's dataset and collate function, to time them."""

    __slots__ = (
        "collate_fn",
        "collate_start",
        "cpu",
        "fetcher",
        "indices",
        "process_cpu",
        "run_queue",
        "source",
        "stage",
        "stamps",
        "tail",
        "track",
    )

    def __init__(self, track: Track, fetcher: Any, indices: Any) -> None:
        self.track, self.fetcher, self.indices = track, fetcher, indices
        self.stage, track.stage = track.stage, Stage.FETCH
        self.collate_fn = fetcher.collate_fn
        self.collate_start = self.tail = 0
        self.source: Any = None
        self.run_queue = track.thread.run_queue_ns()
        self.process_cpu = process_time_ns()
        self.cpu = thread_time_ns()
        self.stamps = [monotonic_ns()]  # the start, then the end of each sample

    def __getitems__(self, indices: Any) -> list[Any]:
        dataset, stamp, samples = self.source, self.stamps.append, []
        for index in indices:
            samples.append(dataset[index])
            stamp(monotonic_ns())
        return samples

    def __next__(self) -> Any:
        try:
            sample = next(self.source)
        except StopIteration:
            self.tail = monotonic_ns() - self.stamps[-1]
            raise
        self.stamps.append(monotonic_ns())
        return sample

    def __iter__(self) -> Iterator[Any]:
        return self

    def collate(self, samples: Any) -> Any:
        self.track.stage = Stage.COLLATE
        self.collate_start = monotonic_ns()
        return self.collate_fn(samples)


class _Hooks:
    def __init__(self, recorder: Recorder, torch: Any) -> None:
        self._recorder = recorder
        self._local = recorder.local
        self._tensor = torch.Tensor

    def before_fetcher(self, _args: Arguments, _kwargs: Keywords) -> tuple[Track, int] | None:
        track = self._local.track
        if track is None or not track.is_worker or track.loader_call is not None:
            return None
        track.stage = Stage.START
        return track, monotonic_ns()

    def after_fetcher(self, token: tuple[Track, int], _fetcher: object, _error: object) -> None:
        track, start = token
        track.stage = Stage.NONE
        track.output.begin_generation()
        totals = thread_time_ns(), track.thread.run_queue_ns()
        track.stream.add(FETCHERS, track.output.generation, start, monotonic_ns(), *totals)

    def before_map(self, args: Arguments, _: Keywords) -> _Fetch | None:
        fetch = self._begin(args)
        if fetch is not None and args[0].auto_collation and not getattr(args[0].dataset, "__getitems__", None):
            fetch.source, args[0].dataset = args[0].dataset, fetch
        return fetch

    def after_map(self, fetch: _Fetch, batch: Any, error: BaseException | None) -> None:
        if fetch.source is not None:
            fetch.fetcher.dataset = fetch.source
        self._end(fetch, batch, error, by_index=True)

    def before_iterable(self, args: Arguments, _: Keywords) -> _Fetch | None:
        fetch = self._begin(args)
        if fetch is not None:
            fetch.source, args[0].dataset_iter = args[0].dataset_iter, fetch
        return fetch

    def after_iterable(self, fetch: _Fetch, batch: Any, error: BaseException | None) -> None:
        fetch.fetcher.dataset_iter = fetch.source
        self._end(fetch, batch, error, by_index=False)

    def _begin(self, args: Arguments) -> _Fetch | None:
        track = self._local.track
        if track is None or not (track.is_worker or track.loader_call is not None):
            return None
        fetch = _Fetch(track, args[0], args[1])
        args[0].collate_fn = fetch.collate
        return fetch

    def _end(self, fetch: _Fetch, batch: Any, error: BaseException | None, by_index: bool) -> None:
        fetcher, track, stamps, end = fetch.fetcher, fetch.track, fetch.stamps, monotonic_ns()
        fetcher.collate_fn, track.stage = fetch.collate_fn, fetch.stage
        cpu = thread_time_ns() - fetch.cpu
        helper_cpu = max(0, process_time_ns() - fetch.process_cpu - cpu)
        run_queue = track.thread.run_queue_ns() - fetch.run_queue
        call = track.loader_call
        if call is not None:
            generation, seq = call.epoch.id, call.epoch.delivered.get(UNKNOWN, 0)
        else:
            generation, seq = track.output.generation, track.output.add(batch)
        outcome = Outcome.BATCH if error is None else Outcome.END if isinstance(error, StopIteration) else Outcome.ERROR
        contents = batches.describe(batch, self._tensor)
        samples = contents.rows
        if fetcher.auto_collation and error is None:
            samples = len(stamps) - 1 or _length(fetch.indices, samples)
        first, slowest, position = _first_and_slowest(stamps)
        fingerprint = 0
        if seq < FINGERPRINTED_BATCHES and error is None:
            fingerprint = batches.fingerprint(fetch.indices if by_index else batch, self._tensor)
        track.stream.add(
            BATCHES,
            *(call is not None, generation, seq, stamps[0], end, outcome),
            end - fetch.collate_start if fetch.collate_start else 0,
            *(cpu, helper_cpu, run_queue, first, fetch.tail, slowest),
            _index_at(fetch.indices, position, fetcher.auto_collation) if by_index else position,
            *(samples, contents.tensors, contents.nbytes, contents.tokens, contents.positions, fingerprint),
        )


def install(recorder: Recorder, probe: Probe, torch: Any) -> None:
    hooks = _Hooks(recorder, torch)
    fetchers = torch.utils.data._utils.fetch
    probe.hook(torch.utils.data._DatasetKind, "create_fetcher", hooks.before_fetcher, hooks.after_fetcher)
    probe.hook(fetchers._MapDatasetFetcher, "fetch", hooks.before_map, hooks.after_map)
    probe.hook(fetchers._IterableDatasetFetcher, "fetch", hooks.before_iterable, hooks.after_iterable)


def _first_and_slowest(stamps: list[int]) -> tuple[float, float, int]:
    """The first sample's time, the slowest's, and its place in the batch. Unknown if a batch is read whole."""
    if len(stamps) < 2:
        return math.nan, math.nan, UNKNOWN
    durations = list(map(operator.sub, stamps[1:], stamps))
    slowest = max(durations)
    return durations[0], slowest, durations.index(slowest)


def _index_at(indices: Any, position: int, is_batched: bool) -> int:
    if is_batched and (position == UNKNOWN or not hasattr(indices, "__getitem__")):
        return UNKNOWN
    try:
        index = operator.index(indices[position] if is_batched else indices)
    except (TypeError, LookupError):
        return UNKNOWN
    return index if 0 <= index < _LARGEST_INDEX else UNKNOWN


def _length(indices: Any, otherwise: int) -> int:
    return len(indices) if hasattr(indices, "__len__") else otherwise
