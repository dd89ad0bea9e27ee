"""Checks the request, and has the target's loader measured and recorded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from unstall.capture.options import Options
from unstall.errors import UnstallError
from unstall.experiments.harness.step import check_step_ms
from unstall.experiments.harness.takeover import Rules
from unstall.experiments.harness.target import Target, Task, run_task
from unstall.experiments.launcher.job import temporary_run
from unstall.experiments.loader.messages import LoopBatch, Measurement, Request
from unstall.experiments.loader.profile import make_profile
from unstall.experiments.loader.results import LoaderProfile
from unstall.sources.recorded.run import open_run
from unstall.store import folders

_SEEDS = 2**32


def profile_loader(
    target: Target,
    request: Request,
    options: Options,
    on_progress: Callable[[int, int], None] | None = None,
    pick: str | None = None,
) -> LoaderProfile:
    """The recording is kept if it has a folder or a trace. Progress is the batches so far, and in all."""
    _check(request)
    kept = folders.claim(Path(options.folder) if options.folder else None) if options.folder or options.trace else None
    with temporary_run(kept) as folder:
        seen = _record(target, request, replace(options, folder=str(folder)), on_progress, pick)
        if not seen.received:
            raise UnstallError(
                f"The {seen.name} loader " + (f"failed at once: {seen.error}" if seen.error else "gave no batches.")
            )
        profile = make_profile(target.name, request, seen, open_run(folder))
    return replace(profile, run=str(kept) if kept else None)


def _check(request: Request) -> None:
    if request.batches is not None and request.batches < 1:
        raise UnstallError(f"--batches must be at least 1, not {request.batches}.")
    if request.warmup is not None and request.warmup < 0:
        raise UnstallError(f"--warmup must be at least 0, not {request.warmup}.")
    if request.step_ms:  # 0 is no step
        check_step_ms(request.step_ms)
    if request.seed is not None and not 0 <= request.seed < _SEEDS:
        raise UnstallError(f"--seed must be from 0 to {_SEEDS - 1}, not {request.seed}.")


def _record(
    target: Target, request: Request, options: Options, on_progress: Callable[[int, int], None] | None, pick: str | None
) -> Measurement:
    task = Task(
        "unstall.experiments.loader.task:measure",
        asdict(request),
        Rules(pick),
        prepare="unstall.experiments.loader.prepare:prepare",
    )
    env = {} if request.seed is None else {"PYTHONHASHSEED": str(request.seed)}
    found = run_task(target, task, on_progress and (lambda counts: on_progress(*counts)), options=options, env=env)
    return Measurement(**found | {"received": [LoopBatch(**each) for each in found["received"]]})
