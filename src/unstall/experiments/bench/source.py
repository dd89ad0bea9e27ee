"""A target's data, cut to one fixed epoch that every mode can deliver."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from unstall.experiments.harness.batches import count_samples
from unstall.experiments.harness.loaders import length_of
from unstall.experiments.harness.takeover import Taken


@dataclass(frozen=True)
class Epochs:
    """The first `limit` batches of a fresh pass, as often as asked."""

    start: Callable[[], Iterable[Any]]
    limit: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.start(), self.limit)


class Source:
    """Any iterable of batches. With a DataLoader there is also `loader`, and with a map-style dataset also `plan`."""

    def __init__(self, taken: Taken, limit: int) -> None:
        self.name = taken.name
        self.limit = limit
        self.full_batches = length_of(taken.batches)
        self._taken = taken
        self.loader: Any = taken.batches if isinstance(taken.batches, DataLoader) else None
        self.plan: list[Any] | None = None
        """Each batch's indices, drawn once from the loader's own sampler."""
        if self.loader is not None and not isinstance(self.loader.dataset, IterableDataset):
            sampler: Any = self.loader.batch_sampler if self.batched else self.loader.sampler
            drawn = itertools.islice(sampler, limit)
            self.plan = [list(indices) if self.batched else indices for indices in drawn]

    @property
    def batched(self) -> bool:
        return self.loader.batch_sampler is not None

    def indices(self) -> list[Any]:
        plan = self.plan or []
        return list(itertools.chain.from_iterable(plan)) if self.batched else plan

    def count_samples(self, position: int, batch: object) -> int:
        return len(self.plan[position]) if self.plan is not None and self.batched else count_samples(batch)

    def lazy(self, limit: int | None = None) -> Iterable[Any]:
        """Made in this process, when asked for."""
        batches, factory = self._taken.batches, self._taken.factory
        if self.loader is not None:
            return self.cut(self.rebuild(), limit)
        if isinstance(batches, Iterator) and factory is not None:
            return Epochs(factory, limit or self.limit)
        return self.cut(batches, limit)

    def cut(self, batches: Iterable[Any], limit: int | None = None) -> Iterable[Any]:
        return batches if self.plan is not None else Epochs(lambda: batches, limit or self.limit)

    def rebuild(self, workers: int = 0, dataset: Any = None, **changes: Any) -> DataLoader[Any]:
        """The user's loader, with its collation and pinning, on our epoch."""
        loader = self.loader
        settings = {"collate_fn": loader.collate_fn, "pin_memory": loader.pin_memory}
        if self.plan is None:
            settings |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        elif self.batched:
            settings |= {"batch_sampler": self.plan}
        else:
            settings |= {"sampler": self.plan, "batch_size": None}
        if workers:
            kept = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
            settings |= {name: getattr(loader, name) for name in kept}
            settings |= {"num_workers": workers, "persistent_workers": True}
        return DataLoader(loader.dataset if dataset is None else dataset, **(settings | changes))
