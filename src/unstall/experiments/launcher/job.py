"""The one way to start a user's command: recorded or not, and in the sandbox or not."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unstall.capture.hooking.guard import say
from unstall.capture.options import Options
from unstall.errors import UnstallError
from unstall.experiments.launcher.limits import Stopper
from unstall.experiments.launcher.signals import SignalRelay, unwind_on_termination
from unstall.monitor.watch import Monitor
from unstall.sandbox import launch as sandbox
from unstall.store import folders, notes
from unstall.timeline import facts

POLL_S = 0.05
STALL_POLL_S, LONGEST_STALL_POLL_S = 1.0, 600.0


@dataclass(frozen=True)
class JobSpec:
    """Outside the sandbox, a job shares our streams, terminal and process group, and gets the signals that we get."""

    command: Sequence[str]
    options: Options | None = None
    """The run to record into. The host is monitored, and every Python of the job records."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to our own environment."""
    sandboxed: bool = False
    """It can then really write only in `temporary` and in its run's folder, which must be a `temporary_run`."""
    temporary: Sequence[str] = ()
    """Folders that the caller removes. If the caller is killed, the sandbox does."""
    records_itself: bool = False
    """Its Pythons are left to switch recording on when they want it."""
    shown_as: Sequence[str] | None = None
    """What the run gives as its command, if the user would not recognise `command`."""
    timeout_s: float = math.inf
    """After this long, `run_job` ends a sandboxed job and raises `TimeoutError`."""


@dataclass
class Running:
    process: subprocess.Popen[bytes]
    relay_signals: Callable[[], bool] = bool
    """Passes on the signals that we got, and returns whether there were any."""
    exit_code: int | None = None
    """For the run to note in place of the process's own."""
    also_ended: list[str] = field(default_factory=list)


def run_job(job: JobSpec, on_stall: Callable[[], object] = bool, **popen: Any) -> int:
    """Waits for the job to end, or ends it at `--steps` or `--for`. Returns the exit code, negative for a signal.

    Once a rank on this host has stalled, `on_stall` is called until it returns true.
    """
    options = job.options and replace(job.options, launcher=f"{platform.node()}:{os.getpid()}")
    with start_job(replace(job, options=options), **popen) as running:
        process = running.process
        if options is None:
            while _is_running(process):
                running.relay_signals()
            return process.returncode
        threading.Thread(target=_watch_for_stall, args=(options.folder, process, on_stall), daemon=True).start()
        stopper, is_due, deadline = Stopper(process, options), False, time.monotonic() + job.timeout_s
        while _is_running(process) and not (is_due := options.is_limited and stopper.is_due()):
            running.relay_signals()
            if time.monotonic() > deadline:
                raise TimeoutError
        if is_due:
            code = stopper.end_job(is_interrupted=running.relay_signals)
        else:
            code = process.returncode
            stopper.release()
        running.exit_code, running.also_ended = code, stopper.ended
    if stopper.ended and not job.sandboxed:
        say(f"stopping the job also ended: {', '.join(stopper.ended)}")
    return code


def run_unrecorded(command: Sequence[str], options: Options) -> int:
    """For a job whose run folder cannot be written. Limits and settings still hold, and they need a folder."""
    if not (options.is_limited or options.settings):
        return run_job(JobSpec(command))
    try:
        scratch = temporary_folder()
    except UnstallError:
        raise UnstallError("--steps, --for and --set need a writable folder: name one with --out.") from None
    with scratch as folder:
        return run_job(JobSpec(command, replace(options, folder=folder)))


@contextlib.contextmanager
def start_job(job: JobSpec, **popen: Any) -> Iterator[Running]:
    """A sandboxed job ends with the block, and all its processes with it. The keywords are those of `Popen`."""
    start, options = _start_in_sandbox if job.sandboxed else _start_in_our_group, job.options
    env = {**os.environ, **job.env}
    if options is None:
        with start(job, env, popen) as running:
            yield running
        return
    if not job.records_itself:
        env |= options.variables(env)
    monitor = Monitor(options.folder, options.max_disk)
    monitor.writer.note(facts.Launch(list(job.command if job.shown_as is None else job.shown_as), options.settings))
    try:
        with start(job, env, popen) as running:
            monitor.start(running.process.pid)
            yield running
        code = running.process.returncode if running.exit_code is None else running.exit_code
        monitor.writer.note(notes.Exit(code, time.monotonic_ns(), running.also_ended))
    finally:
        monitor.stop()


@contextlib.contextmanager
def temporary_run(keep_in: Path | None = None) -> Iterator[Path]:
    """A run's folder for a sandboxed job, which is copied to `keep_in` at the end.

    The job can really write here, so it must not be a folder that may hold the user's own files.
    """
    with temporary_folder() as folder:
        try:
            yield folders.claim(Path(folder))
        finally:
            if keep_in is not None:
                shutil.copymode(keep_in, folder)  # The copy would give `keep_in` the temporary folder's mode.
                shutil.copytree(folder, keep_in, dirs_exist_ok=True)


def temporary_folder(parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    try:
        within = os.path.abspath(parent) if parent else None
        return tempfile.TemporaryDirectory(prefix="unstall-", dir=within, ignore_cleanup_errors=True)
    except OSError as error:
        raise UnstallError(f"Cannot write in {parent or 'the temporary folder (TMPDIR)'}: {error.strerror}.") from None


@contextlib.contextmanager
def _start_in_our_group(job: JobSpec, env: Mapping[str, str], popen: dict[str, Any]) -> Iterator[Running]:
    with SignalRelay() as signals:
        try:
            process = subprocess.Popen(job.command, env=env, close_fds=False, **popen)
        except OSError as error:
            raise UnstallError(f"The command {job.command[0]} could not be started ({error.strerror}).") from None
        signals.tie(process.pid)
        yield Running(process, lambda: signals.relay(process.send_signal))


@contextlib.contextmanager
def _start_in_sandbox(job: JobSpec, env: Mapping[str, str], popen: dict[str, Any]) -> Iterator[Running]:
    temporary = [*job.temporary, job.options.folder] if job.options else job.temporary
    with unwind_on_termination(), sandbox.start(job.command, env, temporary=temporary, **popen) as process:
        yield Running(process)


def _watch_for_stall(folder: str, process: subprocess.Popen[bytes], on_stall: Callable[[], object]) -> None:
    pause_s = STALL_POLL_S
    while process.returncode is None:
        has_stalled = os.path.exists(os.path.join(folder, folders.STALLED + platform.node()))
        time.sleep(pause_s)  # Also once it has stalled, so that every process can write where it stands.
        if has_stalled and process.returncode is None:
            if on_stall():
                return
            pause_s = min(2 * pause_s, LONGEST_STALL_POLL_S)  # Each look reads the whole run.


def _is_running(process: subprocess.Popen[bytes]) -> bool:
    time.sleep(POLL_S)
    return process.poll() is None
