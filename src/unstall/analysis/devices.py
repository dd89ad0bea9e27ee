"""What one rank's device did, and its memory. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import chunks, count_before, sum_by, take
from unstall.analysis.crossings import Crossings, Site, crossings
from unstall.analysis.gpus import GpuUse, gpu_use, is_same_gpu
from unstall.analysis.job import Job
from unstall.analysis.ledger import SAME_INSTANT_S, USEFUL, Bucket
from unstall.analysis.trainer import Trainer
from unstall.store import notes
from unstall.store.columns import Array, Columns
from unstall.store.tables import DEVICE_PROGRESS, MEMORY, Moment

SITES_LISTED = 10


@dataclass(frozen=True)
class Syncs:
    count: int  # a lower bound: those inside operators are not seen
    host_s: float
    idle_s: float
    sites: list[Site]


@dataclass(frozen=True)
class Transfers(Syncs):
    bytes: int
    pinned: int
    non_blocking: int


@dataclass(frozen=True)
class MemoryLevel:
    median_bytes: int
    max_bytes: int


@dataclass(frozen=True)
class MemoryUse:
    """By moment: `before_step`, `after_forward` and `after_backward`. None is unknown."""

    of: str  # "device" or "process"
    in_use: dict[str, MemoryLevel | None]
    reserved: dict[str, MemoryLevel | None]
    peak_bytes: int | None
    capacity_bytes: int | None
    steps_measured: int


@dataclass(frozen=True)
class DeviceSummary:
    """On the CPU all that concerns a queue is None."""

    rank: int
    name: str
    index: int | None = None
    model: str | None = None
    uuid: str | None = None
    phases: dict[str, float] | None = None  # seconds of the stream's time, with any gaps between kernels
    hidden: dict[str, float] | None = None  # seconds of each wait that queued work covered
    syncs: Syncs | None = None
    transfers: Transfers | None = None
    memory: MemoryUse | None = None
    gpu: GpuUse | None = None


def summarise_device(job: Job, trainer: Trainer) -> DeviceSummary:
    device = trainer.log.last(notes.Device)
    if device is None:
        return DeviceSummary(trainer.rank, "cpu", memory=_memory(trainer, None))
    hidden, found = trainer.ledger - trainer.lost, crossings(trainer, trainer.timeline.lost)
    copies = found[Bucket.transfer].rows
    return DeviceSummary(
        trainer.rank,
        *(device.name, device.index, device.model, device.uuid),
        phases=_phases(trainer),
        hidden={bucket.name: float(hidden[bucket]) for bucket in Bucket if bucket not in USEFUL},
        syncs=_syncs(trainer, found[Bucket.sync]),
        transfers=Transfers(
            **vars(_syncs(trainer, found[Bucket.transfer])),
            bytes=int(copies.nbytes.sum()),
            pinned=int(copies.pinned.sum()),
            non_blocking=int(copies.non_blocking.sum()),
        ),
        memory=_memory(trainer, device.memory),
        gpu=own_gpu(job, trainer),
    )


def own_gpu(job: Job, trainer: Trainer) -> GpuUse | None:
    device, monitor = trainer.log.last(notes.Device), job.monitor_of(trainer)
    if device is None or monitor is None:
        return None
    gpus = gpu_use(monitor, trainer.start, trainer.end)
    if device.uuid is None:  # an old torch does not tell
        return gpus[0] if len(gpus) == 1 and device.name == "cuda" else None
    return next((gpu for gpu in gpus if is_same_gpu(device.uuid, gpu.uuid)), None)


def _phases(trainer: Trainer) -> dict[str, float]:
    phases = phase_times(trainer)
    totals = sum_by(phases.bucket, phases.seconds, len(Bucket))
    return {bucket.name: float(totals[bucket]) for bucket in (Bucket.transfer, *USEFUL)}


def phase_times(trainer: Trainer) -> Columns:
    """The device's `seconds` for each stretch in which the host queued work, with its `start` and `bucket`.

    The device starts on one once it has finished the one before, and the host has begun to queue it.
    """
    timeline, progress = trainer.timeline, trainer.log.rows(DEVICE_PROGRESS, trainer.thread)
    if trainer.device == "cpu":
        return Columns(start=timeline.start, bucket=timeline.bucket, seconds=timeline.end - timeline.start)
    inside = (progress.queued > trainer.start + SAME_INSTANT_S) & (progress.queued <= trainer.end + SAME_INSTANT_S)
    is_first = np.append(True, timeline.activity[1:] != timeline.activity[:-1])
    parts = []
    for rows in chunks(max(1, len(progress))):
        own = np.flatnonzero(inside[rows]) + rows.start
        segment = (count_before(timeline.start, progress.queued[own] - SAME_INSTANT_S) - 1).clip(min=0)
        while (goes_on := ~is_first[segment]).any():  # the collector cuts an activity into several
            segment -= goes_on
        start = timeline.start[segment]
        seconds = (progress.done[own] - np.maximum(take(progress.done, own - 1, -np.inf), start)).clip(min=0)
        parts.append(Columns(start=start, bucket=timeline.bucket[segment], seconds=seconds))
    return Columns.join(parts)


def _syncs(trainer: Trainer, found: Crossings) -> Syncs:
    rows = found.rows
    host, idle = float((rows.end - rows.start).sum()), float(rows.idle.sum())
    return Syncs(len(rows), host, idle, found.sites(trainer)[:SITES_LISTED])


def _memory(trainer: Trainer, capacity: int | None) -> MemoryUse | None:
    rows = trainer.log.rows(MEMORY, trainer.thread)
    if np.any(rows.reserved >= 0):  # any others are from before the device was found
        rows = rows[rows.reserved >= 0]
    if not np.any(rows.in_use >= 0):
        return None
    step = np.cumsum(rows.moment == Moment.BEFORE_STEP)
    moments = {name.lower(): rows.moment == moment for name, moment in vars(Moment).items() if name.isupper()}
    in_use, reserved = (
        {name: _level(column[chosen], step[chosen]) for name, chosen in moments.items()}
        for column in (rows.in_use, rows.reserved)
    )
    peak = int(rows.peak.max())
    of = "device" if rows.reserved[0] >= 0 else "process"
    return MemoryUse(of, in_use, reserved, peak if peak >= 0 else None, capacity, int(step[-1]))


def _level(readings: Array, step: Array) -> MemoryLevel | None:
    """A step may have several passes; its reading is the highest."""
    if not np.any(readings >= 0):
        return None
    by_step = np.maximum.reduceat(readings, np.flatnonzero(np.diff(step, prepend=-1)))
    return MemoryLevel(int(np.median(by_step)), int(by_step.max()))
