"""Starts a job with recording switched on, and waits for it."""

from __future__ import annotations

import dataclasses
import os
import platform
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from unstall.capture.hooking.guard import say
from unstall.capture.options import Options
from unstall.errors import UnstallError
from unstall.experiments.launcher.limits import Stopper
from unstall.experiments.launcher.signals import SignalRelay
from unstall.monitor.watch import Monitor
from unstall.store import folders, notes
from unstall.timeline import facts

POLL_S = 0.05
STALL_POLL_S, LONGEST_STALL_POLL_S = 1.0, 600.0


def launch(command: Sequence[str], options: Options, on_stall: Callable[[], object] = bool) -> int:
    """Returns the exit code, negative for a signal.

    The job shares our streams, terminal and process group. Once a trainer on this host has stalled,
    `on_stall` is called until it returns true.
    """
    options = dataclasses.replace(options, launcher=f"{platform.node()}:{os.getpid()}")
    monitor = Monitor(options.folder, options.max_disk)
    monitor.writer.note(facts.Launch(list(command), options.settings))
    environment = {**os.environ, **options.variables(os.environ)}
    with SignalRelay() as signals:
        job = _start(command, environment, signals)
        monitor.start(job.pid)
        threading.Thread(target=_watch_for_stall, args=(options.folder, job, on_stall), daemon=True).start()
        stopper, is_due = Stopper(job, options), False
        while _is_running(job) and not (is_due := options.is_limited and stopper.is_due()):
            signals.relay(job.send_signal)
        if is_due:
            code = stopper.end_job(is_interrupted=lambda: signals.relay(job.send_signal))
        else:
            code = job.returncode
            stopper.release()
    if stopper.ended:
        say(f"stopping the job also ended: {', '.join(stopper.ended)}")
    monitor.writer.note(notes.Exit(code, time.monotonic_ns(), stopper.ended))
    monitor.stop()
    return code


def launch_unrecorded(command: Sequence[str], options: Options) -> int:
    """For a job whose run folder cannot be written. Limits and settings still hold, and they need a folder."""
    if options.is_limited or options.settings:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="unstall-", ignore_cleanup_errors=True)
        except OSError:
            raise UnstallError("--steps, --for and --set need a writable folder: name one with --out.") from None
        with scratch as folder:
            return launch(command, dataclasses.replace(options, folder=folder))
    with SignalRelay() as signals:
        job = _start(command, os.environ, signals)
        while _is_running(job):
            signals.relay(job.send_signal)
    return job.returncode


def _start(command: Sequence[str], environment: Mapping[str, str], signals: SignalRelay) -> subprocess.Popen[bytes]:
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UnstallError(f"The command {command[0]} could not be started ({error.strerror}).") from None
    signals.tie(job.pid)
    return job


def _watch_for_stall(folder: str, job: subprocess.Popen[bytes], on_stall: Callable[[], object]) -> None:
    pause_s = STALL_POLL_S
    while job.returncode is None:
        has_stalled = os.path.exists(os.path.join(folder, folders.STALLED + platform.node()))
        time.sleep(pause_s)  # after the sign too, for every process to write where it stands
        if has_stalled and job.returncode is None:
            if on_stall():
                return
            pause_s = min(2 * pause_s, LONGEST_STALL_POLL_S)  # each look reads the whole run


def _is_running(job: subprocess.Popen[bytes]) -> bool:
    time.sleep(POLL_S)
    return job.poll() is None
