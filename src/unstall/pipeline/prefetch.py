"""Fetches the next batches on a thread while the model works on this one."""

from __future__ import annotations

import copy
import dataclasses
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from unstall.errors import UnstallError
from unstall.pipeline.arguments import positive_count
from unstall.pipeline.loader_parts import hides_its_epoch, position_keeper
from unstall.pipeline.prefetch_thread import Mark, Plan, Producer

T = TypeVar("T")


class Prefetch(Generic[T]):
    """Yields what `iterable` yields, in order, fetching at most `depth` items ahead on a thread.

    Each `iter()` is one epoch and ends the one before. With `across_epochs`, the next epoch is begun while this one
    finishes. `on_epoch(number)` is called on the thread just before each epoch is begun, counting from 0: the place
    for `sampler.set_epoch`. An error is raised where the item would have come.

    A seed gives the same run whatever the timing, and `state_dict()` describes what the loop has received.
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
        if across_epochs and on_epoch is None and hides_its_epoch(iterable):
            warnings.warn(
                "Prefetch could not tell when set_epoch() is called, so it begins no epoch early. Pass it as on_epoch.",
                stacklevel=2,
            )
            across_epochs = False
        across_epochs = across_epochs and not isinstance(iterable, Iterator)
        self._plan = Plan(iterable, positive_count("depth", depth), across_epochs, on_epoch)
        self._epochs_begun = 0
        self._producer: Producer | None = None
        self._stop: Callable[[], object] | None = None

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """So that `loader.sampler` and `loader.dataset` go on working once the loader is wrapped."""
        if name.startswith("_") or name == "iterable":
            raise AttributeError(name)
        found = getattr(self.iterable, name)
        # Not methods of the class, since frameworks take any loader that has them for one that can resume.
        return {"state_dict": self._state_dict, "load_state_dict": self._load_state_dict}.get(name, found)

    def __iter__(self) -> Iterator[T]:
        producer = self._producer
        running = producer is not None and producer.is_running()
        if producer is not None and running and isinstance(self.iterable, Iterator):
            return _Epoch(self, producer)  # An iterator goes on where it was, so nothing fetched ahead is lost.
        if producer is None or not running or not self._can_continue(producer):
            self.close()
            producer = self._producer = Producer(self._plan, self._epochs_begun)
            self._stop = weakref.finalize(self, producer.stop)
        producer.begin_epoch(self._epochs_begun)
        self._epochs_begun += 1
        epoch = _Epoch(self, producer)
        if (error := producer.take().error) is not None:
            producer.stop()
            raise error
        return epoch

    def close(self) -> None:
        """Stops the thread and drops what it fetched ahead. Iterating again starts a new one."""
        stop, self._stop = self._stop, None
        if stop is not None and self._producer is not None:
            stop()
            if self._producer.is_ahead():
                _rewind(position_keeper(self.iterable), self._producer.last.position)

    def __enter__(self) -> Prefetch[T]:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_producer": None, "_stop": None}

    def _state_dict(self) -> Any:
        producer = self._producer
        if producer is None or producer.last.state is None or not (producer.is_running() or producer.is_ahead()):
            return self.iterable.state_dict()  # type: ignore[attr-defined]
        if isinstance(state := producer.last.state, Exception):
            raise state
        return copy.deepcopy(state)

    def _load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.close()
        self._producer = None
        return self.iterable.load_state_dict(*args, **kwargs)  # type: ignore[attr-defined]

    def _can_continue(self, producer: Producer) -> bool:
        if not self._plan.across_epochs or producer.last.value is not Mark.END:
            return False
        if (reason := producer.spoiled_by()) is not None:
            warnings.warn(f"{reason} This epoch starts over, and no later one is begun early.", stacklevel=3)
            self._plan = dataclasses.replace(self._plan, across_epochs=False)
        return reason is None


class _Epoch(Iterator[T]):
    """`break` drops the last reference to this, which stops the thread."""

    def __init__(self, owner: Prefetch[T], producer: Producer) -> None:
        self._owner = owner  # In `for batch in Prefetch(...)`, nothing else keeps it alive.
        self._producer = producer
        self._ended = False
        self._abandon = weakref.finalize(self, _abandon, owner, producer)
        if isinstance(owner.iterable, Iterator):
            self._abandon.detach()

    def __next__(self) -> T:
        if self._ended:
            raise StopIteration
        fetch = self._producer.take()
        if fetch.value is not Mark.END:
            item, fetch.value = fetch.value, None  # Only the loop keeps the batch alive.
            return item  # type: ignore[no-any-return]
        self._ended = True
        self._abandon.detach()
        if fetch.error is not None or not self._owner._plan.across_epochs:
            self._owner.close()
        error, fetch.error = fetch.error, None
        raise StopIteration if error is None else error


def _abandon(owner: Prefetch[Any], producer: Producer) -> None:
    if owner._producer is producer:
        owner.close()


def _rewind(iterable: Any, state: Any) -> None:
    """Puts an iterable that keeps its position back to what the loop received.

    Others take a loaded state as the place to resume their next pass, which would otherwise start afresh. The two
    kinds are told apart on a copy, by whether the state reads back at once.
    """
    if state is None or isinstance(state, Exception):
        return
    try:
        trial = copy.copy(iterable)
        trial.load_state_dict(copy.deepcopy(state))
        if pickle.dumps(copy.deepcopy(trial.state_dict())) == pickle.dumps(state):
            iterable.load_state_dict(copy.deepcopy(state))
    except Exception as error:  # noqa: BLE001 - the iterable's own methods may raise anything
        warnings.warn(f"Prefetch could not give back what it had fetched ahead: {error!r}", stacklevel=1)
