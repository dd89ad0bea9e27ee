"""Checks the request, and has the target's loader pulled and recorded."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from unstall.capture.options import Options
from unstall.errors import UnstallError
from unstall.experiments.harness.step import check_step_ms
from unstall.experiments.harness.target import Target, run_task
from unstall.experiments.loader.profile import make_profile
from unstall.experiments.loader.request import Pass, Pulled, Request
from unstall.experiments.loader.results import LoaderProfile
from unstall.monitor.watch import Monitor
from unstall.store import folders, notes
from unstall.store.reader import read_run
from unstall.timeline import facts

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
    with _recording_folder(kept) as folder:
        seen, pid = _record(target, request, replace(options, folder=str(folder)), on_progress, pick)
        if not seen.pulled:
            raise UnstallError(
                f"The {seen.name} loader " + (f"failed at once: {seen.error}" if seen.error else "gave no batches.")
            )
        profile = make_profile(target.name, request, seen, read_run(folder), pid)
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


@contextlib.contextmanager
def _recording_folder(kept: Path | None) -> Iterator[Path]:
    """The target can really write here, so it is never `--out` itself, which may hold the user's own files."""
    with tempfile.TemporaryDirectory(prefix="unstall-loader-") as folder:
        try:
            yield folders.claim(Path(folder))
        finally:
            if kept is not None:
                shutil.copymode(kept, folder)  # The copy would give `kept` the temporary folder's.
                shutil.copytree(folder, kept, dirs_exist_ok=True)


def _record(
    target: Target, request: Request, options: Options, on_progress: Callable[[int, int], None] | None, pick: str | None
) -> tuple[Pass, int]:
    monitor, pids = Monitor(options.folder), []
    command = ["python", target.script, *target.arguments] if target.script else []
    monitor.writer.note(facts.Launch(list(command), options.settings))
    env = {**os.environ, **options.variables(os.environ)}
    if request.seed is not None:
        env["PYTHONHASHSEED"] = str(request.seed)

    def on_start(pid: int) -> None:
        pids.append(pid)
        monitor.start(pid)

    try:
        found = run_task(
            target,
            "unstall.experiments.loader.task:pull",
            asdict(request),
            on_progress and (lambda counts: on_progress(*counts)),
            pick=pick,
            env=env,
            prepare="unstall.experiments.loader.prepare:prepare",
            on_start=on_start,
            temporary=[options.folder],
        )
        monitor.writer.note(notes.Exit(int(found["error"] is not None), time.monotonic_ns()))
    finally:
        monitor.stop()
    return Pass(**found | {"pulled": [Pulled(**each) for each in found["pulled"]]}), pids[0]
