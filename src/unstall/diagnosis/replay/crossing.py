"""What it costs to have workers at all: starting them, ending them, and handing batches over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import max_by, mean, take
from unstall.analysis.loaders import Loader
from unstall.store import notes
from unstall.store.columns import Array, Columns
from unstall.store.reader import ProcessLog
from unstall.store.tables import USAGE

# For what a recording did not show. They were measured where an empty Python loop took _BYTECODE_S a turn, and are
# scaled by what it takes on the recorded machine.
_BYTECODE_S = 17e-9
_SHARED_BYTE_S = 1.1e-9
_FORK_S = 0.010
_BOOT_S = 0.012
_EXIT_S = 0.014
_RESUME_S = 0.001
_SEND_S, _SEND_TENSOR_S = 0.0005, 0.0001
_RECEIVE_S, _RECEIVE_TENSOR_S = 0.0008, 0.0004
# Of the time to write fresh shared memory: the part that private memory does not cost, and the reader's part.
_SHARING_SHARE, _MAPPING_SHARE = 0.7, 0.2
# An exit that takes longer than this, and than this many launches, is waiting for something.
_LONGEST_EXIT_S = 0.06
_LAUNCHES_AN_EXIT = 3
LARGE_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Lifecycle:
    """Seconds for one worker; but `resume` and `linger` are for a whole epoch."""

    launch: float  # in the trainer
    boot_cpu: float
    boot_blocked: float
    resume: float
    exit_cpu: float
    linger: float


@dataclass(frozen=True)
class Handoff:
    """Seconds for one batch."""

    send_cpu: float
    sharing: float  # the part of `send_cpu` that was recorded as collation
    receive_cpu: float
    receive_blocked: float
    unmapping: float = 0.0  # in the loop, when the batch before is let go


def lifecycle_of(
    loader: Loader, logs: list[ProcessLog], machine: notes.Machine | None, cores: float, startup_s: float
) -> Lifecycle:
    pace, epochs = _pace(machine), loader.epochs
    workers = loader.workers[loader.workers.is_new & ~np.isnan(loader.workers.opening)]
    in_iter = (epochs.end - epochs.start - epochs.sampler - epochs.paused).clip(min=0)
    resume = _or(mean(in_iter[epochs.generation > 0]), _RESUME_S * pace)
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
    exit_cpu, linger = _exit(loader, logs, cores, min(launch, _FORK_S * pace * 10), _EXIT_S * pace)
    return Lifecycle(launch, _or(mean(cpu), 0), _or(mean(slowest), 0), resume, exit_cpu, linger)


def _exit(loader: Loader, logs: list[ProcessLog], cores: float, launch: float, otherwise: float) -> tuple[float, float]:
    teardowns, epochs, batches = loader.teardowns, loader.epochs, loader.batches
    if not len(teardowns):
        return otherwise, 0.0
    # After a `break`, workers first finish the batch in hand, which the replay plays by itself.
    busy_until = max_by(batches.epoch, batches.end, len(epochs))[teardowns.epoch]
    start = np.fmax(teardowns.start, busy_until)
    seconds = (teardowns.end - start).clip(min=0)
    rounds = np.maximum(epochs.workers[teardowns.epoch] / cores, 1)
    slow = rounds * max(_LONGEST_EXIT_S, _LAUNCHES_AN_EXIT * launch)
    lingering = np.zeros(len(seconds))
    if (seconds > slow).any():
        # What follows a worker's last record is Python's own shutdown, which is long in a spawned one.
        workers = loader.workers[loader.workers.process >= 0]
        last_words = np.array([logs[process].rows(USAGE).time.max(initial=0) for process in workers.process])
        lingering = np.nan_to_num(max_by(workers.epoch, last_words, len(epochs))[teardowns.epoch] - start)
        lingering = np.where(lingering > slow, np.minimum(lingering, seconds), 0)
    return float(((seconds - lingering) / rounds).mean()), float(lingering.mean())


def handoff_of(loader: Loader, machine: notes.Machine | None, queueing: float, after_pulls: Array) -> Handoff:
    """`queueing` is the trainer's wait for a core for each second of CPU; `after_pulls`, the loop code after each."""
    made, pulls, pace = loader.made, loader.delivered, _pace(machine)
    nbytes, tensors = (_or(mean(counts.astype(float)), 0) for counts in (made.nbytes, made.tensors))
    sharing = nbytes * ((machine and machine.shared_byte_s) or _SHARED_BYTE_S) * _SHARING_SHARE
    if not len(loader.workers):
        send = (_SEND_S + _SEND_TENSOR_S * tensors) * pace + sharing
        receive = (_RECEIVE_S + _RECEIVE_TENSOR_S * tensors) * pace + sharing * _MAPPING_SHARE
        return Handoff(send, 0, receive * 0.6, receive * 0.4)
    # In a worker, the default collation writes straight into shared memory.
    collate = _or(mean(made.collate * made.cpu / (made.end - made.start).clip(min=1e-9)), 0)
    sharing = 0 if not loader.settings.default_collate else collate if nbytes >= LARGE_BATCH_BYTES else 0
    cpu = _usual((pulls.cpu - pulls.sampler - pulls.paused).clip(min=0))
    blocked = _usual(_after_sending(pulls, loader.batches)) - cpu * (1 + queueing)
    unmapping = float(after_pulls.clip(max=sharing / 2).mean())
    return Handoff(_or(mean(made.send_cpu), 0) + sharing, sharing, cpu, max(0.0, blocked), unmapping)


def _after_sending(pulls: Columns, batches: Columns) -> Array:
    sending = (take(batches.sent, pulls.batch, -np.inf) - np.fmax(pulls.start, take(batches.end, pulls.batch, 0))).clip(
        0
    )
    return (pulls.handoff - sending - pulls.paused).clip(min=0)  # type: ignore[no-any-return]


def _usual(seconds: Array) -> float:
    """The mean, less the imports of the first hand-off and the odd hiccup."""
    return float(seconds.clip(max=np.percentile(seconds, 95, method="lower")).mean())


def _pace(machine: notes.Machine | None) -> float:
    """Process work follows the speed of bytecode only loosely."""
    return float(np.sqrt(machine.bytecode_s / _BYTECODE_S)) if machine else 1.0


def _or(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
