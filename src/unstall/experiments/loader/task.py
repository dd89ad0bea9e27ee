"""The task that runs in the target's process: pull batches while the recorder watches."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from unstall.capture.state.steps import StepCounter
from unstall.experiments.harness.batches import count_samples
from unstall.experiments.harness.child import error_in_a_line, find_function, print_traceback
from unstall.experiments.harness.loaders import seed_loader
from unstall.experiments.harness.step import oversleep_s
from unstall.experiments.harness.takeover import Taken
from unstall.experiments.loader.describe import describe
from unstall.experiments.loader.overhead import overhead
from unstall.experiments.loader.prepare import AfterTakeover, manual, recorder, seed_generators
from unstall.experiments.loader.request import Pass, Pulled, Request
from unstall.experiments.loader.timed_transforms import time_transforms_of
from unstall.timeline.codes import Activity, Stage

_BATCHES = 100
_WARMUP = 5
_ROUNDS_OF_WORKERS = 10
_PROGRESS_EVERY_S = 0.1


class _Step(torch.nn.Module):
    """A module with a parameter, which the recorder takes for the model. Describing the batch is part of the step."""

    def __init__(self, step_ms: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(0, device="cpu"))
        self._pause_s = step_ms / 1e3 - oversleep_s()

    def forward(self, batch: object, pulled: Pulled, function: Callable[[Any], Any] | None) -> None:
        describe(batch, pulled, function)
        time.sleep(max(0.0, pulled.got + self._pause_s - time.monotonic()))


def _mark_step(batch: object, pulled: Pulled, function: Callable[[Any], Any] | None) -> None:
    describe(batch, pulled, function)
    manual().step()  # Or a prefetching thread could pass for the trainer.


class _OwnIteration:
    """Hides that a subclass with its own `__iter__` is a DataLoader, so that it is recorded as a level of its own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


def pull(taken: Taken, options: dict[str, Any], progress: Callable[[Any], None]) -> dict[str, Any]:
    request = Request(**options)
    function = find_function(request.describe, "--describe") if request.describe else None
    step = _Step(request.step_ms) if request.step_ms else _mark_step
    result = Pass(taken.name, taken.construction_s, *_counts(request, taken))
    _make_ready(taken, request.seed)
    drawn = _watch_sampler(taken.batches)
    is_counted = _is_plain_loader(taken.batches) and getattr(taken.batches, "batch_sampler", None) is not None
    total, told_at, iterator, batch = result.warmup + result.batches, 0.0, None, None
    while len(result.pulled) < total:
        if time.monotonic() > told_at + _PROGRESS_EVERY_S:
            progress([len(result.pulled), total])
            told_at = time.monotonic()
        if len(result.pulled) == 1:
            result.has_helpers = threading.active_count() > 1 or bool(multiprocessing.active_children())
        overhead.seconds, asked = 0.0, time.monotonic()
        try:
            iterator = _iterate(taken.batches) if iterator is None else iterator
            batch = next(iterator)
        except StopIteration:
            break
        except Exception as error:  # noqa: BLE001 - what was measured before it is still reported
            print_traceback(error)
            result.error = error_in_a_line(error)
            break
        result.pulled.append(pulled := Pulled(asked, time.monotonic(), overhead.seconds))
        pulled.samples = None if is_counted else count_samples(batch)
        step(batch, pulled, function)
        pulled.done = time.monotonic()
    for pulled, indices in zip(result.pulled, drawn, strict=False):
        with contextlib.suppress(TypeError):
            pulled.indices = list(map(operator.index, indices if isinstance(indices, Iterable) else [indices]))
    return {**vars(result), "pulled": list(map(vars, result.pulled))}


def _counts(request: Request, taken: Taken) -> tuple[int, int]:
    """Workers deliver in rounds, and a count that ended inside one would flatter or wrong the loader."""
    workers = max(1, taken.batches.num_workers) if isinstance(taken.batches, DataLoader) else 1

    def in_whole_rounds(count: int) -> int:
        return workers * math.ceil(count / workers)

    warmup = in_whole_rounds(_WARMUP) if request.warmup is None else request.warmup
    options = recorder().options
    if options.trace:  # It is taken before the rest, which it would slow.
        cycle = options.trace_wait + options.trace_warmup + options.trace_active
        warmup += in_whole_rounds(options.trace_repeat * cycle + 1)
    return warmup, request.batches or in_whole_rounds(max(_BATCHES, _ROUNDS_OF_WORKERS * workers))


def _make_ready(taken: Taken, seed: int | None) -> None:
    # The script may have been stopped inside something that the recorder was timing.
    track = recorder().track()
    track.activity, track.stage, track.loader_call, track.tags = Activity.OTHER, Stage.NONE, None, None
    track.steps, recorder().session.training, AfterTakeover.has_come = StepCounter(), track, True
    recorder().guard("transforms").guarded(time_transforms_of)(taken.batches)
    if seed is not None:
        seed_generators(seed)
        for seen in taken.loaders:
            seed_loader(seen.loader, seed)


def _is_plain_loader(source: object) -> bool:
    return getattr(type(source), "__iter__", None) is DataLoader.__iter__


def _iterate(source: Any) -> Iterator[Any]:
    if isinstance(source, DataLoader) and not _is_plain_loader(source):
        return manual().iterables.iterate(_OwnIteration(source), type(source).__name__, ())
    return manual().iterables.iterate(source, None, ())


def _watch_sampler(loader: Any) -> list[Any]:
    """A list that fills with each batch's indices, for datasets that are read a whole batch at a time."""
    drawn: list[Any] = []
    if _is_plain_loader(loader) and getattr(loader, "in_order", True):
        recorder().guard("indices").hook(
            _BaseDataLoaderIter,
            "_next_index",
            lambda args, _: args[0]._dataset is loader.dataset or None,
            lambda _, indices, __: drawn.append(indices),
        )
    return drawn
