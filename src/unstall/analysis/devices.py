"""What one rank's device did. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.arrays import chunks, count_before, sum_by, take
from unstall.analysis.crossings import Crossings, Site, crossings
from unstall.analysis.gpus import GpuUse, gpu_use, is_same_gpu
from unstall.analysis.job import Job
from unstall.analysis.ledger import SAME_INSTANT_S, USEFUL, Bucket
from unstall.analysis.memory import MemoryUse, memory_use
from unstall.analysis.trainer import Trainer
from unstall.store.columns import Columns
from unstall.store.tables import DEVICE_PROGRESS
from unstall.timeline import facts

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
class DeviceSummary:
    """On the CPU, and on a device that cannot be timed, all that concerns a queue is None."""

    rank: int
    name: str
    is_timed: bool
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
    device = trainer.log.last(facts.DeviceInfo)
    if device is None or not trainer.has_queue:
        return DeviceSummary(trainer.rank, trainer.device, trainer.is_timed, memory=memory_use(trainer, None))
    hidden, found = trainer.ledger - trainer.lost, crossings(trainer, trainer.timeline.lost)
    copies = found[Bucket.transfer].rows
    return DeviceSummary(
        trainer.rank,
        *(device.name, device.is_timed, device.index, device.model, device.uuid),
        phases=_phases(trainer),
        hidden={bucket.name: float(hidden[bucket]) for bucket in Bucket if bucket not in USEFUL},
        syncs=_syncs(trainer, found[Bucket.sync]),
        transfers=Transfers(
            **vars(_syncs(trainer, found[Bucket.transfer])),
            bytes=int(copies.nbytes.sum()),
            pinned=int(copies.pinned.sum()),
            non_blocking=int(copies.non_blocking.sum()),
        ),
        memory=memory_use(trainer, device.memory),
        gpu=own_gpu(job, trainer),
    )


def own_gpu(job: Job, trainer: Trainer) -> GpuUse | None:
    device, monitor = trainer.log.last(facts.DeviceInfo), job.monitor_of(trainer)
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
    if not trainer.has_queue:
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
