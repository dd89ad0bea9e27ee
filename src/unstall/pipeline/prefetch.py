"""Fetches the next batches on a thread while the model works on this one."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from unstall.errors import UnstallError
from unstall.pipeline.arguments import positive_count

T = TypeVar("T")

# A fetch cannot be interrupted, and one that never returns must not hang the loop that left it.
_PATIENCE_S = 60.0


class Prefetch(Generic[T]):
    """Yields what `iterable` yields, in order, fetching at most `depth` items ahead on a thread.

    Each `iter()` is one epoch and ends the one before. With `across_epochs`, the next epoch is begun while this one
    finishes. `on_epoch(number)` is called on the thread just before each epoch is begun, counting from 0: the place
    for `sampler.set_epoch`. An error is raised where the item would have come.
    """

    def __init__(
        self,
        iterable: Iterable[T],
        depth: int = 2,
        across_epochs: bool = False,
        *,
        on_epoch: Callable[[int], object] | None = None,
    ) -> None:
        if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
            raise UnstallError(f"Prefetch needs an iterable, such as a DataLoader, not {type(iterable).__name__}.")
        self.iterable = iterable
        self._plan = _Plan(iterable, positive_count("depth", depth), across_epochs, on_epoch)
        self._epochs_begun = 0
        self._producer: _Producer | None = None
        self._stop: Callable[[], object] | None = None

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """So that `loader.sampler` and `loader.dataset` go on working once the loader is wrapped."""
        if name.startswith("_") or name == "iterable":
            raise AttributeError(name)
        return getattr(self.iterable, name)

    def __iter__(self) -> Iterator[T]:
        if self._producer is None or not self._can_continue(self._producer):
            self.close()
            self._producer = _Producer(self._plan, self._epochs_begun)
            self._stop = weakref.finalize(self, self._producer.stop)
        self._producer.begin_epoch(self._epochs_begun)
        self._epochs_begun += 1
        return _Epoch(self, self._producer)

    def close(self) -> None:
        """Stops the thread and drops what it fetched ahead. Iterating again starts a new one."""
        if self._stop is not None:
            self._stop()
        self._producer = self._stop = None

    def __enter__(self) -> Prefetch[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_producer": None, "_stop": None}

    def _can_continue(self, producer: _Producer) -> bool:
        if not producer.is_between_epochs():
            return False
        if self._plan.on_epoch is None and producer.epoch_settings != _epoch_settings(self.iterable):
            warnings.warn(
                "set_epoch() was called after Prefetch had begun the next epoch, so that epoch starts over. "
                "Pass it as on_epoch=sampler.set_epoch to keep the head start.",
                stacklevel=3,
            )
            return False
        return True


@dataclass(frozen=True)
class _Plan:
    iterable: Iterable[Any]
    depth: int
    across_epochs: bool
    on_epoch: Callable[[int], object] | None


@dataclass(frozen=True)
class _End:
    error: BaseException | None = None
    next_epoch_settings: Sequence[int] = ()


class _Epoch(Iterator[T]):
    """`break` drops the last reference to this, which stops the thread."""

    def __init__(self, owner: Prefetch[T], producer: _Producer) -> None:
        self._owner = owner  # In `for batch in Prefetch(...)`, nothing else keeps it alive.
        self._producer = producer
        self._abandon = weakref.finalize(self, producer.stop)

    def __next__(self) -> T:
        if not self._abandon.alive:
            raise StopIteration
        item = self._producer.take()
        if not isinstance(item, _End):
            return item  # type: ignore[no-any-return]
        if self._producer.is_between_epochs():
            self._abandon.detach()
        else:
            self._abandon()
        if item.error is not None:
            raise item.error
        raise StopIteration


class _Producer:
    """The thread and its queue. It refers to neither Prefetch nor _Epoch, so that dropping them can stop it."""

    def __init__(self, plan: _Plan, first_epoch: int) -> None:
        self.epoch_settings: Sequence[int] = ()
        self._plan = plan
        self._changed = threading.Condition()
        self._queue: collections.deque[Any] = collections.deque()
        self._items_ahead = 0
        self._consumers_epoch = first_epoch
        self._epoch_finished = False
        self._stopped = False
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=(first_epoch, _thread_settings()), name="unstall-prefetch", daemon=True
        )
        # Registered last, so run first: a daemon thread that is inside torch when Python exits aborts the process.
        atexit.register(self.stop)
        self._thread.start()

    def is_between_epochs(self) -> bool:
        return self._plan.across_epochs and self._epoch_finished and not self._stopped and os.getpid() == self._pid

    def begin_epoch(self, number: int) -> None:
        with self._changed:
            self._consumers_epoch = number
            self._epoch_finished = False
            self._changed.notify_all()

    def take(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopped)
            if self._stopped:
                raise UnstallError("This epoch of Prefetch was ended by close() or by a later iter().")
            item = self._queue.popleft()
            if isinstance(item, _End):
                self._epoch_finished = item.error is None
                self.epoch_settings = item.next_epoch_settings
            else:
                self._items_ahead -= 1
                self._changed.notify_all()
            return item

    def stop(self) -> None:
        if os.getpid() != self._pid:  # A forked worker has a copy of this object, but not the thread.
            return
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._changed.notify_all()
        atexit.unregister(self.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE_S)
            if self._thread.is_alive():
                warnings.warn("Prefetch is still inside a fetch; its thread ends when that returns.", stacklevel=1)

    def _run(self, epoch: int, settings: Callable[[], None]) -> None:
        try:
            settings()
            while self._wait_for_turn(epoch):
                self._fetch_epoch(epoch)
                self._put(_End(next_epoch_settings=_epoch_settings(self._plan.iterable)))
                if not self._plan.across_epochs:
                    return
                epoch += 1
        except BaseException as error:  # noqa: BLE001 - the consumer raises it
            self._put(_End(error))

    def _wait_for_turn(self, epoch: int) -> bool:
        """Never more than one epoch ahead, or an empty iterable would spin."""
        with self._changed:
            self._changed.wait_for(lambda: epoch <= self._consumers_epoch + 1 or self._stopped)
            return not self._stopped

    def _fetch_epoch(self, epoch: int) -> None:
        if self._plan.on_epoch is not None:
            self._plan.on_epoch(epoch)
        iterator = iter(self._plan.iterable)
        with contextlib.suppress(StopIteration):
            while self._wait_for_room():
                self._put(next(iterator))

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._items_ahead < self._plan.depth or self._stopped)
            return not self._stopped

    def _put(self, item: object) -> None:
        with self._changed:
            if not self._stopped:
                self._queue.append(item)
                self._items_ahead += not isinstance(item, _End)
                self._changed.notify_all()


def _thread_settings() -> Callable[[], None]:
    """torch keeps these for each thread. A new thread would pin and copy every rank's batches on GPU 0."""
    grad_enabled = torch.is_grad_enabled()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def apply() -> None:
        torch.set_grad_enabled(grad_enabled)
        if device is not None:
            torch.cuda.set_device(device)

    return apply


def _epoch_settings(loader: object) -> list[int]:
    """What `set_epoch` last told the loader and its parts."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
    parts += [getattr(loader, name, None) for name in ("sampler", "dataset")]
    epochs = [getattr(part, "epoch", None) for part in parts if hasattr(part, "set_epoch")]
    return [epoch for epoch in epochs if isinstance(epoch, int)]
