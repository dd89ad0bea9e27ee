"""What it costs to start workers and to end them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.loaders.loader import Loader
from unstall.simulation.typical import known_or, pace_of
from unstall.timeline import facts
from unstall.timeline.arrays import max_by, mean
from unstall.timeline.process import Process

# Typical costs, for what a recording did not show.
_FORK_S = 0.010
_BOOT_S = 0.012
_EXIT_S = 0.014
_RESUME_S = 0.001
# An exit that takes longer than this, and than this many launches, is waiting for something.
_LONGEST_EXIT_S = 0.06
_LAUNCHES_AN_EXIT = 3


@dataclass(frozen=True)
class Lifecycle:
    """Seconds for one worker; but `resume` and `linger` are for a whole epoch."""

    launch: float  # in the training process
    boot_cpu: float
    boot_blocked: float
    resume: float
    exit_cpu: float
    linger: float


def lifecycle_of(
    loader: Loader, processes: Sequence[Process], machine: facts.Machine | None, cores: float, startup_s: float
) -> Lifecycle:
    pace, epochs = pace_of(machine), loader.epochs
    workers = loader.workers[loader.workers.is_new & ~np.isnan(loader.workers.opening)]
    in_iter = (epochs.end - epochs.start - epochs.sampler - epochs.paused).clip(min=0)
    resume = known_or(mean(in_iter[epochs.generation > 0]), _RESUME_S * pace)
    if not len(workers):
        # Any other start method imports the script again.
        boot = _BOOT_S * pace + (0 if loader.settings.start_method in ("fork", None) else startup_s)
        return Lifecycle(_FORK_S * pace, boot, 0, resume, _EXIT_S * pace, 0)
    each = (in_iter / np.maximum(epochs.workers, 1))[workers.epoch]
    booting = (workers.opening - epochs.start[workers.epoch] - each * (workers.index + 1)).clip(min=0)
    cpu = np.minimum(workers.cpu, np.maximum(booting, _BOOT_S * pace))
    blocked = (booting - cpu - np.nan_to_num(workers.run_queue)).clip(min=0)
    slowest = max_by(workers.epoch, blocked, len(epochs))
    launch = float(each.mean())
    exit_cpu, linger = _exit(loader, processes, cores, min(launch, _FORK_S * pace * 10), _EXIT_S * pace)
    return Lifecycle(launch, known_or(mean(cpu), 0), known_or(mean(slowest), 0), resume, exit_cpu, linger)


def _exit(
    loader: Loader, processes: Sequence[Process], cores: float, launch: float, otherwise: float
) -> tuple[float, float]:
    teardowns, epochs, batches = loader.teardowns, loader.epochs, loader.batches
    if not len(teardowns):
        return otherwise, 0.0
    # After a `break`, workers first finish the batch in hand, which the replay plays by itself.
    busy_until = max_by(batches.epoch, batches.end, len(epochs))[teardowns.epoch]
    start = np.fmax(teardowns.start, busy_until)
    seconds = (teardowns.end - start).clip(min=0)
    turns = np.maximum(epochs.workers[teardowns.epoch] / cores, 1)
    slow = turns * max(_LONGEST_EXIT_S, _LAUNCHES_AN_EXIT * launch)
    lingering = np.zeros(len(seconds))
    if (seconds > slow).any():
        # What follows a worker's last record is Python's own shutdown, which is long in a spawned one.
        workers = loader.workers[loader.workers.process >= 0]
        last_heard = np.array([processes[number].last_heard for number in workers.process])
        lingering = np.nan_to_num(max_by(workers.epoch, last_heard, len(epochs))[teardowns.epoch] - start)
        lingering = np.where(lingering > slow, np.minimum(lingering, seconds), 0)
    return float(((seconds - lingering) / turns).mean()), float(lingering.mean())
