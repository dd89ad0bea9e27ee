"""`unstall.batches`, for loaders that are not a DataLoader."""

from __future__ import annotations

from unstall.api.counters import is_tracing
from unstall.capture import switch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from unstall.capture.state.stacks import Lines


class Batches:
    """Stands in for an iterable, whose attributes it passes on."""

    _iterable: Any
    _name: str | None
    _lines: Lines = ()

    def __iter__(self) -> Iterator[Any]:
        if switch.manual is None or is_tracing():
            return iter(self._iterable)  # type: ignore[no-any-return]
        return switch.manual.iterables.iterate(self._iterable, self._name, self._lines)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_iterable":  # copy and pickle ask before there is one
            raise AttributeError(name)
        return getattr(self._iterable, name)


class SizedBatches(Batches):
    def __len__(self) -> int:
        return len(self._iterable)


class BatchIterator(Batches):
    """For an iterator, which may also be advanced with no iter()."""

    _recorded: tuple[object, Iterator[Any]] | None = None

    def __iter__(self) -> Iterator[Any]:
        if hasattr(type(self._iterable).__iter__, "__code__"):  # written in Python, so it may start an epoch
            self._recorded = switch.manual, super().__iter__()
            return self._recorded[1]
        return self

    def __next__(self) -> Any:
        manual = switch.manual
        if manual is None or is_tracing():
            return next(self._iterable)
        if self._recorded is None or self._recorded[0] is not manual:
            self._recorded = manual, manual.iterables.iterate(self._iterable, self._name, self._lines, started=True)
        return next(self._recorded[1])


class SizedBatchIterator(BatchIterator, SizedBatches):
    pass


def batches(iterable: Iterable[Any], name: str | None = None) -> Batches:
    """Record any iterable of batches as a loader: `for batch in unstall.batches(stream):`. It keeps its `len`."""
    if hasattr(iterable, "__next__"):
        wrapped: Batches = SizedBatchIterator() if hasattr(iterable, "__len__") else BatchIterator()
    else:
        wrapped = SizedBatches() if hasattr(iterable, "__len__") else Batches()
    wrapped._iterable, wrapped._name = iterable, name
    if switch.manual is not None and not is_tracing():
        wrapped._lines = switch.manual.iterables.here()
    return wrapped
