"""The fetching of each batch, in a worker or in the process that trains."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from time import monotonic_ns, thread_time_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Function, Guard, Keywords
from unstall.capture.hooking.inspection import is_array
from unstall.capture.hooking.patching import takes_exactly
from unstall.capture.loaders.detail import Detail
from unstall.capture.loaders.fetches import Fetch
from unstall.capture.loaders.sample_files import SlowFiles
from unstall.capture.recorder import Recorder
from unstall.capture.state.track import Track
from unstall.store import notes
from unstall.store.tables import FETCHERS
from unstall.timeline.codes import UNKNOWN, Stage

_FETCH = Stage.FETCH
_LARGEST_INDEX = 2**63
_STOCK_COLLATE = "torch.utils.data._utils.collate"
_NoteFile = Callable[[tuple[bool, int, int], Any, int, float], object]


class _LoaderFetch(Fetch):
    """One fetch. While it lasts, this stands in for the fetcher's dataset and collate function, to time them."""

    __slots__ = ("by_index", "collate_fn", "fetcher", "indices", "note_file", "source")

    def __init__(self, track: Track, fetcher: Any, indices: Any, by_index: bool, note_file: _NoteFile) -> None:
        self.note_file = note_file
        self.fetcher, self.indices, self.by_index = fetcher, indices, by_index
        self.collate_fn = fetcher.collate_fn
        self.source: Any = None
        Fetch.__init__(self, track)

    def sample_count(self, rows: int) -> int:
        if not self.fetcher.auto_collation:
            return rows
        return len(self.stamps) - 1 or (len(self.indices) if _is_plain_sequence(self.indices) else rows)

    def index_at(self, position: int) -> int:
        return _index_at(self.indices, position, self.fetcher.auto_collation) if self.by_index else position

    def identity(self, batch: Any) -> Any:
        return self.indices if self.by_index else batch

    def found_slow_sample(self, key: tuple[bool, int, int], position: int, took_ns: float) -> None:
        if self.by_index:
            self.note_file(key, self.source, self.index_at(position), took_ns)

    def offer_to(self, detail: Detail, seq: int, took_ns: int, samples: int) -> None:
        if self.by_index and self.fetcher.auto_collation and self.outer_tags is None:
            detail.measured(seq, took_ns, samples, getattr(self.collate_fn, "__module__", None) == _STOCK_COLLATE)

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
        self._slow_files = SlowFiles()
        self._note_file = recorder.guard("sample files").guarded(self._write_file_name)

    def _write_file_name(self, key: tuple[bool, int, int], dataset: Any, index: int, took_ns: float) -> None:
        if name := self._slow_files.name_of(dataset, index, took_ns):
            self._recorder.session.writer.note(notes.SlowSample(*key, name))

    def before_fetcher(self, _args: Arguments, _kwargs: Keywords) -> tuple[Track, int] | None:
        track = self._local.track
        if track is None or not track.is_worker or track.epoch is not None:
            return None
        track.stage = Stage.START
        return track, monotonic_ns()

    def after_fetcher(self, token: tuple[Track, int], _fetcher: object, _error: object) -> None:
        track, start = token
        track.stage = Stage.NONE
        track.output.begin_generation()
        totals = thread_time_ns(), track.thread.run_queue_ns()
        track.stream.add(FETCHERS, track.output.generation, start, monotonic_ns(), *totals)

    def before_map(self, args: Arguments, kwargs: Keywords) -> _LoaderFetch | None:
        indices = args[1] if len(args) > 1 else kwargs["possibly_batched_index"]
        fetch = self._begin(args[0], indices, by_index=True)
        if fetch is not None and args[0].auto_collation and not getattr(args[0].dataset, "__getitems__", None):
            fetch.source, args[0].dataset = args[0].dataset, fetch
        return fetch

    def after_map(self, fetch: _LoaderFetch, batch: Any, error: BaseException | None) -> None:
        if fetch.source is not None:
            fetch.fetcher.dataset = fetch.source
        self._end(fetch, batch, error)

    def before_iterable(self, args: Arguments, _: Keywords) -> _LoaderFetch | None:
        fetch = self._begin(args[0], args[1], by_index=False)
        if fetch is not None:
            fetch.source, args[0].dataset_iter = args[0].dataset_iter, fetch
        return fetch

    def after_iterable(self, fetch: _LoaderFetch, batch: Any, error: BaseException | None) -> None:
        fetch.fetcher.dataset_iter = fetch.source
        self._end(fetch, batch, error)

    def _begin(self, fetcher: Any, indices: Any, by_index: bool) -> _LoaderFetch | None:
        track = self._local.track
        if track is None or not (track.is_worker or track.epoch is not None):
            return None
        fetch = _LoaderFetch(track, fetcher, indices, by_index, self._note_file)
        fetcher.collate_fn = fetch.collate
        return fetch

    def _end(self, fetch: _LoaderFetch, batch: Any, error: BaseException | None) -> None:
        fetch.fetcher.collate_fn = fetch.collate_fn
        fetch.end(batch, error, self._tensor)


def install(recorder: Recorder, guard: Guard, torch: Any) -> None:
    hooks = _Hooks(recorder, torch)
    fetchers, local, is_tracing = torch.utils.data._utils.fetch, recorder.local, guard.is_tracing

    def unless_quick(original: Function) -> Function:
        """A batch that `Detail` skips is fetched with nothing around it."""
        measured = guard.around(original, hooks.before_map, hooks.after_map)

        def hooked(fetcher: Any, possibly_batched_index: Any) -> Any:
            indices = possibly_batched_index  # torch's name, by which a subclass may pass it
            track = None if guard.is_wary and is_tracing() else local.track
            is_quick = track is not None and track.epoch is not None and (detail := track.epoch.detail).may_skip
            if track is not None and is_quick and type(indices) is list and len(indices) == detail.samples:
                detail.may_skip -= 1
                track.stage = _FETCH
                return original(fetcher, indices)
            return measured(fetcher, indices)

        return hooked if takes_exactly(original, 2) else measured

    guard.hook(torch.utils.data._DatasetKind, "create_fetcher", hooks.before_fetcher, hooks.after_fetcher)
    guard.wrap(fetchers._MapDatasetFetcher, "fetch", unless_quick)
    guard.hook(fetchers._IterableDatasetFetcher, "fetch", hooks.before_iterable, hooks.after_iterable)


def _is_plain_sequence(indices: Any) -> bool:
    """A batch sampler may yield anything, and its `__len__` or `__getitem__` may do anything."""
    return type(indices) in (list, tuple, range) or (_is_on_host(indices) and indices.ndim > 0)


def _is_on_host(value: Any) -> bool:
    return is_array(value) or (type(value) is sys.modules["torch"].Tensor and value.is_cpu)


def _index_at(indices: Any, position: int, is_batched: bool) -> int:
    if is_batched and (position == UNKNOWN or not _is_plain_sequence(indices)):
        return UNKNOWN
    try:
        index = indices[position] if is_batched else indices
        number = operator.index(index) if type(index) is int or _is_on_host(index) else UNKNOWN
    except (TypeError, LookupError):
        return UNKNOWN
    return number if 0 <= number < _LARGEST_INDEX else UNKNOWN
