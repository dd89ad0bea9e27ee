"""What a replay may change."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setup:
    """One loader. Each factor scales a part of its cost: 1 is as recorded, 0 is free."""

    workers: int
    prefetch: int
    keeps_workers: bool
    in_order: bool
    one_iterator: bool = False
    across_epochs: bool = False  # the next epoch's batches are fetched while this one ends
    even_shards: bool = False
    single_threaded: bool = False
    longest_batch_s: float = math.inf  # a slower batch costs what a typical one does
    head_is_kept: bool = False  # what an iterable does before its first batch survives with its worker
    start: float = 1
    head: float = 1
    tail: float = 1
    sampler: float = 1
    handoff: float = 1
    sampling: float = 1
    collating: float = 1

    def free(self) -> Setup:
        """Only the first start of its workers is left."""
        parts = dict.fromkeys(("head", "tail", "sampler", "handoff", "sampling", "collating"), 0.0)
        return dataclasses.replace(self, keeps_workers=True, across_epochs=True, **parts)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Cores:
    count: float
    for_workers: float
    neighbours: float  # runnable threads that are not of this rank
    model_has_pool: bool = False  # it computes on several threads, which meet after each operator


@dataclass(frozen=True)
class Scenario:
    setups: tuple[Setup, ...]  # one for each replayed loader
    cores: Cores
    device_speed: float = 1

    def with_setup(self, loader: int, setup: Setup | None = None, **changes: Any) -> Scenario:
        setups = list(self.setups)
        setups[loader] = dataclasses.replace(setup or setups[loader], **changes)
        return dataclasses.replace(self, setups=tuple(setups))

    def with_cores(self, **changes: Any) -> Scenario:
        return dataclasses.replace(self, cores=dataclasses.replace(self.cores, **changes))
