"""Recording from inside the training process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from unstall.api.runs import Run
from unstall.capture.install import install
from unstall.capture.options import OPTIONS_VARIABLE, RUN_VARIABLE, Options
from unstall.store import folders

_MONITOR_EXIT_S = 5


@contextlib.contextmanager
def record(out: str | os.PathLike[str] | None = None) -> Iterator[Run]:
    """Record the training inside the `with` block, into `out` or a new folder under `.unstall/`."""
    folder = folders.claim(None if out is None else Path(out)).absolute()
    options = Options(str(folder))
    with _monitor(folder), _environment(options.variables(os.environ)):
        recorder = install(options)
        try:
            yield Run(folder)
        finally:
            recorder.remove()
            with contextlib.suppress(OSError):
                (folder / folders.CLOSED).touch()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """So that spawned workers record too."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _monitor(folder: Path) -> Iterator[None]:
    environment = {name: value for name, value in os.environ.items() if name not in (RUN_VARIABLE, OPTIONS_VARIABLE)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    try:
        monitor = subprocess.Popen(
            [sys.executable, "-m", "unstall.monitor", str(folder), str(os.getpid())],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of a notebook's interrupt
        )
    except OSError:
        yield  # the report says that no monitor ran
        return
    try:
        yield
    finally:
        # A byte, since forked workers hold the pipe open and closing our end would not reach the monitor.
        with contextlib.suppress(subprocess.TimeoutExpired):
            monitor.communicate(b"\n", timeout=_MONITOR_EXIT_S)
        monitor.kill()
