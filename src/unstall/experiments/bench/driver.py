"""Checks the request, has the modes measured in the target's process, and draws the conclusions."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from unstall.analysis.statistics import Distribution
from unstall.errors import UnstallError
from unstall.experiments.bench.advice import advise
from unstall.experiments.bench.results import (
    FIXED_MODES,
    AudioSettings,
    BenchResult,
    Data,
    Mode,
    Request,
    Timing,
)
from unstall.experiments.harness.step import check_step_ms
from unstall.experiments.harness.takeover import Rules
from unstall.experiments.harness.target import Target, TargetDied, Task, run_task
from unstall.experiments.launcher.job import temporary_folder

_TARGETS_BATCHES = 50
_MODE = re.compile(r"eager|lazy|cached_first|cached_later|ray|(prefetch|workers)[1-9][0-9]{0,2}")


def run_bench(
    target: Target | AudioSettings,
    request: Request,
    on_progress: Callable[[str], None] | None = None,
    pick: str | None = None,
) -> BenchResult:
    _check(target, request)
    with temporary_folder(request.folder) as folder:
        limit = request.batches or _TARGETS_BATCHES
        if isinstance(target, AudioSettings):
            limit = request.batches or math.ceil(target.samples / target.batch_size)
            keywords = {"folder": folder, **asdict(target)}
            target = Target(factory="unstall.experiments.bench.audio:make_loader", keywords=keywords)
        arguments = {"request": asdict(request), "limit": min(limit, sys.maxsize - 1), "folder": folder}
        found = _measure_modes(target, arguments, on_progress, pick)
    data, modes = Data(**found["data"]), [_mode(fields) for fields in found["modes"]]
    return BenchResult(request, data, found["cores"], modes, advise(data, modes, request.step_ms))


def _measure_modes(
    target: Target, arguments: dict[str, Any], on_progress: Callable[[str], None] | None, pick: str | None
) -> Any:
    """A mode may take the process with it, by a crash or for lack of memory. The rest then run in a new one."""
    latest: dict[str, Any] = {}

    def note(news: dict[str, Any]) -> None:
        latest.update(news)
        if on_progress is not None:
            on_progress(news["text"])

    task = Task("unstall.experiments.bench.task:measure_modes", arguments, Rules(pick))
    try:
        return run_task(target, task, note, temporary=[arguments["folder"]])
    except TargetDied as death:
        if "left" not in latest:
            raise
        found, (fatal, *left) = latest["found"], latest["left"]
        found["modes"].append(asdict(Mode(fatal, "failed", str(death))))
    if left:
        arguments = arguments | {"request": arguments["request"] | {"modes": left}}
        found["modes"] += _measure_modes(target, arguments, on_progress, pick)["modes"]
    return found


def _check(target: Target | AudioSettings, request: Request) -> None:
    for step_ms in request.step_ms:
        check_step_ms(step_ms)
    counts = {"epochs": request.epochs, "batches": request.batches}
    for name, count in (counts | (asdict(target) if isinstance(target, AudioSettings) else {})).items():
        if count is not None and count < 1:
            raise UnstallError(f"--{name.replace('_', '-')} must be at least 1, not {count}.")
    if request.warmup < 0:
        raise UnstallError(f"--warmup must be at least 0, not {request.warmup}.")
    for name in request.modes:
        if not _MODE.fullmatch(name):
            raise UnstallError(f"There is no mode {name}. The modes are {', '.join(FIXED_MODES)}, workersN and ray.")
    if request.skip_ray and set(request.modes) == {"ray"}:
        raise UnstallError("--skip-ray leaves none of the --modes to measure.")


def _mode(fields: dict[str, Any]) -> Mode:
    timings = [
        Timing(**timing | {part: Distribution(**timing[part]) for part in ("fetch", "step")})
        for timing in fields["timings"]
    ]
    return Mode(**{**fields, "timings": timings})
