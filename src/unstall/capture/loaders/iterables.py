"""Records any iterable of batches as a loader with no workers."""

from __future__ import annotations

import copy
import dataclasses
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from time import monotonic_ns
from typing import Any

from unstall.capture.hooking.guard import Arguments, Guard, Keywords
from unstall.capture.loaders.calls import Epoch, LoaderCall, recording_next
from unstall.capture.loaders.fetches import Fetch
from unstall.capture.loaders.registry import dataset_name
from unstall.capture.recorder import Recorder
from unstall.capture.state.counters import MAX_LENGTH
from unstall.capture.state.stacks import Lines, is_users, lines_of
from unstall.timeline import facts
from unstall.timeline.codes import Activity


class RecordedIterator:
    def __init__(self, iterables: Iterables, iterable: Iterable[Any], name: str | None, lines: Lines) -> None:
        self.source: Any = iterable
        self.name, self.lines = name, lines
        self.epoch: Epoch | None = None
        self.described: Mapping[str, Any] = {}
        self._next = iterables.next

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._next(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("source"), name)

    def __copy__(self) -> Any:
        return copy.copy(self.source)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is that of the job's own iterator."""
        return operator.getitem, ((self.source,), 0)

    def __del__(self) -> None:
        if self.epoch is not None:
            self.epoch.finished = True


class Iterables:
    def __init__(self, recorder: Recorder, guard: Guard) -> None:
        self._recorder = recorder
        self._numbers: dict[tuple[str, Lines], int] = {}
        self._start = guard.around(_start, self._before_iter, self._after_iter)
        fetch = guard.around(lambda recorded: next(recorded.source), self._before_fetch, _after_fetch)
        self.next = recording_next(recorder, guard, fetch, {}, operator.attrgetter("epoch"))

    def iterate(
        self, iterable: Iterable[Any], name: str | None, lines: Lines, started: bool = False, **described: Any
    ) -> Iterator[Any]:
        """`lines` is where it was handed to us, if that is known. One that is `started` gets no iter().

        The keywords are further fields of its `facts.LoaderSettings`.
        """
        known = (_torch_class("torch.utils.data.dataloader", name) for name in ("DataLoader", "_BaseDataLoaderIter"))
        if isinstance(iterable, tuple(known)):
            return iter(iterable)  # recorded already, and with its workers
        recorded = RecordedIterator(self, iterable, name, lines)
        recorded.described = described
        recorded.source = self._start(recorded, started)
        return recorded

    def here(self) -> Lines:
        return lines_of(sys._getframe())

    def _before_iter(self, args: Arguments, _: Keywords) -> LoaderCall:
        return LoaderCall(self._recorder.track(), Activity.ITER, args[0], Epoch(self._recorder))

    def _after_iter(self, call: LoaderCall, _iterator: object, error: BaseException | None) -> None:
        try:
            if error is None:
                call.epoch.write(self._recorder, self._number(call.subject), call.start)
                call.subject.epoch = call.epoch
        finally:
            call.end()

    def _number(self, recorded: RecordedIterator) -> int:
        source, session = recorded.source, self._recorder.session
        name = str(recorded.name or _name_of(source))[:MAX_LENGTH]
        lines = recorded.lines or self.here()
        origin = name, tuple(line for line in lines if is_users(line[0]))
        if origin not in self._numbers:
            self._numbers[origin] = next(self._recorder.loader_ids)
        number = self._numbers[origin]
        if number not in session.noted_iterables:
            session.noted_iterables.add(number)
            stack = session.stacks.number(lines)
            note = facts.LoaderSettings(number, name, stack, iterable=True, in_order=None, is_dataloader=False)
            session.writer.note(dataclasses.replace(note, **recorded.described))
        return number

    def _before_fetch(self, args: Arguments, _: Keywords) -> Fetch | None:
        return None if args[0].epoch is None else Fetch(self._recorder.track())


def _after_fetch(fetch: Fetch, batch: object, error: BaseException | None) -> None:
    if isinstance(error, StopIteration):
        fetch.tail = monotonic_ns() - fetch.stamps[0]
    fetch.end(batch, error, _torch_class("torch", "Tensor"))


def _start(recorded: RecordedIterator, started: bool) -> Any:
    return recorded.source if started else iter(recorded.source)


def _name_of(source: object) -> str:
    """A generator goes by its function's name."""
    return str(source.__name__) if hasattr(type(source), "gi_code") else dataset_name(source)  # type: ignore[attr-defined]


class _Absent:
    pass


def _torch_class(module: str, name: str) -> type:
    return getattr(sys.modules.get(module), name, _Absent)
