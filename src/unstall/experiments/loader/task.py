"""The task that runs in the target's process: take batches while the recorder watches."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from unstall.capture.state.steps import StepCounter
from unstall.experiments.harness.batches import count_samples
from unstall.experiments.harness.child import error_in_a_line, find_function, print_traceback
from unstall.experiments.harness.loaders import seed_generators, seed_loader
from unstall.experiments.harness.loop import SimulatedStep, run_epoch
from unstall.experiments.harness.step import Step
from unstall.experiments.harness.takeover import Taken
from unstall.experiments.loader.describe import describe
from unstall.experiments.loader.messages import LoopBatch, Measurement, Request
from unstall.experiments.loader.prepare import AfterTakeover, manual, recorder
from unstall.experiments.loader.timed_transforms import time_transforms_of
from unstall.timeline.codes import Activity, Stage

_BATCHES = 100
_WARMUP = 5
_BATCHES_A_WORKER = 10
_PROGRESS_EVERY_S = 0.1


class _OwnIteration:
    """Hides that a subclass with its own `__iter__` is a DataLoader, so that it is recorded as a level of its own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


def measure(taken: Taken, arguments: dict[str, Any], progress: Callable[[Any], None]) -> dict[str, Any]:
    request = Request(**arguments)
    function = find_function(request.describe, "--describe") if request.describe else None
    step = SimulatedStep(Step(request.step_ms)) if request.step_ms else None
    result = Measurement(os.getpid(), taken.name, taken.construction_s, *_counts(request, taken))
    _make_ready(taken, request.seed)
    drawn = _watch_sampler(taken.batches)
    is_counted = _is_plain_loader(taken.batches) and getattr(taken.batches, "batch_sampler", None) is not None

    def examine(position: int, batch: object) -> None:
        overhead_s = recorder().meter.take_ns() / 1e9
        result.received.append(LoopBatch(overhead=overhead_s, samples=None if is_counted else count_samples(batch)))
        describe(batch, result.received[-1], function)
        if step is None:
            manual().step()  # Or a prefetching thread could pass for the training thread.
        if position == 0:
            result.has_helpers = threading.active_count() > 1 or bool(multiprocessing.active_children())

    total, told_at = result.warmup + result.batches, time.monotonic()
    progress([0, total])
    batches = itertools.islice(_until_an_error(taken.batches, result), min(total, sys.maxsize))
    for times in run_epoch(batches, step, examine):
        latest = result.received[-1]
        latest.asked, latest.got, latest.done = times
        if latest.done > told_at + _PROGRESS_EVERY_S:
            progress([len(result.received), total])
            told_at = time.monotonic()
    for each, indices in zip(result.received, drawn, strict=False):
        with contextlib.suppress(TypeError):
            each.indices = list(map(operator.index, indices if isinstance(indices, Iterable) else [indices]))
    return {**vars(result), "received": list(map(vars, result.received))}


def _until_an_error(batches: Iterable[Any], result: Measurement) -> Iterator[Any]:
    """The recorder's overhead is counted anew for each batch."""
    try:
        recorder().meter.take_ns()
        iterator = _iterate(batches)
        while True:
            yield next(iterator)
            recorder().meter.take_ns()
    except StopIteration:
        return
    except Exception as error:  # noqa: BLE001 - what was measured before it is still reported
        print_traceback(error)
        result.error = error_in_a_line(error)


def _counts(request: Request, taken: Taken) -> tuple[int, int]:
    """Workers deliver in turn, so a count that is no multiple of theirs would flatter or wrong the loader."""
    workers = max(1, taken.batches.num_workers) if isinstance(taken.batches, DataLoader) else 1

    def rounded_up(count: int) -> int:
        return workers * math.ceil(count / workers)

    warmup = rounded_up(_WARMUP) if request.warmup is None else request.warmup
    options = recorder().options
    if options.trace:  # It is taken before the rest, which it would slow.
        cycle = options.trace_wait + options.trace_warmup + options.trace_active
        warmup += rounded_up(options.trace_repeat * cycle + 1)
    return warmup, request.batches or rounded_up(max(_BATCHES, _BATCHES_A_WORKER * workers))


def _make_ready(taken: Taken, seed: int | None) -> None:
    # The script may have been stopped inside something that the recorder was timing.
    track = recorder().track()
    track.activity, track.stage, track.epoch, track.tags = Activity.OTHER, Stage.NONE, None, None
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
