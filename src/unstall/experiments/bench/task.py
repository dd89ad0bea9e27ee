"""The task that runs in the target's process: set each mode up, check its data, then time it."""

from __future__ import annotations

import itertools
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from unstall.analysis.statistics import distribution
from unstall.errors import UnstallError
from unstall.experiments.bench import resources
from unstall.experiments.bench.modes import Bench, CannotApply, Pipeline, open_mode
from unstall.experiments.bench.reference import Reference, Verdict
from unstall.experiments.bench.results import FIXED_MODES, Data, Mode, Request, Timing, split_mode
from unstall.experiments.bench.source import Source
from unstall.experiments.harness.child import error_in_a_line
from unstall.experiments.harness.fingerprint import Fingerprint, fingerprint
from unstall.experiments.harness.loop import SYSTEM_CLOCK, Clock, SimulatedStep, run_epoch
from unstall.experiments.harness.step import Step
from unstall.experiments.harness.takeover import Taken

T = TypeVar("T")

_MOST_WORKERS = 8


def measure_modes(
    taken: Taken, arguments: dict[str, Any], progress: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """Progress holds a line for the user, and once modes are being measured, what is found and what is left."""
    request = Request(**arguments["request"])
    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores is the experiment.
    progress({"text": f"Reading {taken.name}"})
    source = Source(taken, arguments["limit"])
    # A dataset may work only inside a worker, so the modes get their chance even if this fails.
    outcome = _attempt(lambda: Reference(source))
    reference = outcome if isinstance(outcome, Reference) else None
    if reference is not None:
        data, known_bytes = reference.data, reference.data.full_bytes or reference.epoch_bytes
        if not data.batches:
            raise UnstallError(f"{taken.name} gave no batches.")
    else:
        data, known_bytes = _unread(source), 0
    bench = Bench(source, Path(arguments["folder"]), known_bytes)
    names = _mode_names(request, source)
    found: dict[str, Any] = {"data": asdict(data), "cores": resources.cores(), "modes": []}
    for at, name in enumerate(names):
        progress({"text": f"Measuring {name} ({at + 1} of {len(names)})", "found": found, "left": names[at:]})
        found["modes"].append(asdict(_run_mode(name, bench, reference, request)))
    return found


def _mode_names(request: Request, source: Source) -> list[str]:
    counts = {2, 4, min(resources.cores(), _MOST_WORKERS), getattr(source.loader, "num_workers", 0)} - {0}
    names = request.modes or [*FIXED_MODES, *(f"workers{count}" for count in sorted(counts)), "ray"]
    # Ray goes last, as a process that has been its driver is not safe to fork.
    return sorted((name for name in names if name != "ray" or not request.skip_ray), key=lambda name: name == "ray")


def _run_mode(name: str, bench: Bench, reference: Reference | None, request: Request) -> Mode:
    outcome = _attempt(lambda: _measure(name, bench, reference, request))
    if isinstance(outcome, Mode):
        return outcome
    return Mode(name, "skipped" if isinstance(outcome, CannotApply) else "failed", error_in_a_line(outcome))


def _measure(name: str, bench: Bench, reference: Reference | None, request: Request) -> Mode:
    resources.release_memory()
    memory_before = resources.memory_in_use()
    started = time.perf_counter()
    with open_mode(name, bench) as pipeline:
        first_batch_at, memory, prints = _inspect(pipeline)
        disk_bytes = pipeline.disk_bytes()
        timings = [time_epochs(pipeline, ms, request, bench.source.count_samples) for ms in request.step_ms]
    verdict: Verdict = (None, "there is no plain pass to compare it with")
    if reference is not None:
        verdict = reference.compare_shards(split_mode(name)[1]) if pipeline.sharded else reference.compare(prints)
    return Mode(
        name,
        timings=timings,
        setup_s=first_batch_at - started,
        memory_bytes=None if memory_before is None else max(0, memory - memory_before),
        disk_bytes=disk_bytes,
        same_data=verdict[0],
        data_note=verdict[1],
    )


def time_epochs(
    pipeline: Pipeline,
    step_ms: float,
    request: Request,
    count_samples: Callable[[int, Any], int],
    clock: Clock = SYSTEM_CLOCK,
) -> Timing:
    """Warm-up is a pass of its own, so that every timed epoch has its start."""
    step = SimulatedStep(Step(step_ms), clock)
    if request.warmup:
        pipeline.before_epoch()
        list(run_epoch(itertools.islice(pipeline.batches, request.warmup), step, clock=clock))
    fetches: list[float] = []
    steps: list[float] = []
    counts: list[int] = []
    for _ in range(request.epochs):
        pipeline.before_epoch()
        started = clock.now()
        times = list(run_epoch(pipeline.batches, step, lambda *batch: counts.append(count_samples(*batch)), clock))
        ended = clock.now()
        if not times:
            raise UnstallError("An epoch gave no batches: the data can be read only once.")
        _, arrived, done = np.array(times).T
        fetches.extend(arrived - np.append(started, done[:-1]))
        fetches[-1] += ended - done[-1]
        steps.extend(done - arrived)
    samples, wall_s = sum(counts), float(sum(fetches) + sum(steps))
    busy_s = float(np.minimum(steps, step_ms / 1e3).sum())
    fetch_ms, step_taken_ms = (distribution(np.array(seconds) * 1e3) for seconds in (fetches, steps))
    return Timing(step_ms, len(steps), samples, wall_s, busy_s / wall_s, samples / wall_s, fetch_ms, step_taken_ms)


def _inspect(pipeline: Pipeline) -> tuple[float, int, list[Fingerprint]]:
    """An epoch that is not timed: when its first batch came, the most memory in use, and what it held."""
    first_batch_at, memory = 0.0, 0
    prints: list[Fingerprint] = []
    for count, batch in enumerate(pipeline.batches, 1):
        first_batch_at = first_batch_at or time.perf_counter()
        if count.bit_count() == 1:
            resources.release_memory()
            memory = max(memory, resources.memory_in_use() or 0)
        prints.append(fingerprint(batch))
    return first_batch_at, memory, prints


def _attempt(action: Callable[[], T]) -> T | Exception:
    """The one guard: the user's code can raise anything, and the other modes must go on."""
    try:
        return action()
    except Exception as error:  # noqa: BLE001
        return error


def _unread(source: Source) -> Data:
    batches = None if source.plan is None else len(source.plan)
    cut_short = (source.full_batches or 0) > source.limit
    return Data(source.name, source.plan is not None, batches, None, cut_short, source.full_batches, None, None, None)
