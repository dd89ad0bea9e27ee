"""What one rank's device did. Field names are keys of `report --json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.analysis.devices.gpus import GpuUse, gpu_use, own_gpu
from unstall.analysis.devices.kernels import KernelProfile, kernel_profile
from unstall.analysis.devices.memory import MemoryUse, memory_use
from unstall.analysis.devices.syncs import BlockingCalls, Site, blocking_calls
from unstall.analysis.devices.time import DeviceTime, device_time
from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import by_category
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before
from unstall.timeline.codes import MODEL_CATEGORIES, SAME_INSTANT_S, Category
from unstall.timeline.device import Device, DeviceWork
from unstall.timeline.table import Codes, Floats, Table

SITES_LISTED = 10


@dataclass(frozen=True)
class SyncSummary:
    count: int  # without those inside operators, which are only sampled
    host_s: float
    idle_s: float
    sites: list[Site]


@dataclass(frozen=True)
class TransferSummary(SyncSummary):
    bytes: int
    pinned: int
    non_blocking: int


@dataclass(frozen=True)
class DeviceSummary(DeviceTime):
    """On the CPU, and on a device that cannot be timed, all that concerns a queue is None."""

    rank: int
    name: str
    is_timed: bool
    index: int | None = None
    model: str | None = None
    uuid: str | None = None
    phases: dict[str, float] | None = None  # seconds of its work, by the phase that queued it
    hidden: dict[str, float] | None = None  # seconds of each wait that queued work covered
    syncs: SyncSummary | None = None
    transfers: TransferSummary | None = None
    memory: MemoryUse | None = None
    gpu: GpuUse | None = None
    profile: KernelProfile | None = None  # of a profiler trace


def summarise_devices(job: Job) -> list[DeviceSummary]:
    """Those of every rank of a trace. Of a recording, which may have thousands, those of the ranks in detail."""
    ranks = job.map(_of_rank) if job.is_traced else map(_of_rank, job.detailed)
    return [device for devices in ranks for device in devices]


def _of_rank(rank: Rank) -> list[DeviceSummary]:
    devices: Sequence[Device | None] = rank.timeline.devices or [None]
    return [_summarise(rank, device) for device in devices]


def _summarise(rank: Rank, own: Device | None) -> DeviceSummary:
    """Syncs, copies and hidden waits are the whole rank's."""
    times: dict[str, Any] = vars(device_time(rank, own)) | {"profile": kernel_profile(rank, own)}
    if not rank.has_queue:
        return DeviceSummary(rank.number, rank.device, rank.is_timed, memory=memory_use(rank, None), **times)
    device = own.info if own else rank.timeline.device_info
    gpu = own_gpu(rank, device)
    hidden = (rank.host_time - rank.lost).clip(min=0)  # a collective or a copy may lose more than its call's time
    syncs, copies = blocking_calls(rank, rank.spans.lost)
    phases = phase_times(rank, own)
    totals = by_category(phases.category, phases.seconds)
    return DeviceSummary(
        rank.number,
        *(device.name, device.is_timed, device.index, device.model, device.uuid),
        phases={category.name: float(totals[category]) for category in (Category.transfer, *MODEL_CATEGORIES)},
        hidden={category.name: float(hidden[category]) for category in Category if category not in MODEL_CATEGORIES},
        syncs=_summarise_calls(rank, syncs),
        transfers=TransferSummary(
            **vars(_summarise_calls(rank, copies)),
            bytes=int(copies.rows.nbytes.sum()),
            pinned=int(copies.rows.pinned.sum()),
            non_blocking=int(copies.rows.non_blocking.sum()),
        ),
        memory=None if device.number else memory_use(rank, device.memory),
        gpu=gpu_use(rank.monitor, gpu, rank.start, rank.end) if rank.monitor and gpu else None,
        **times,
    )


@dataclass(frozen=True, eq=False)
class PhaseTimes(Table):
    launched: Floats
    category: Codes  # of the host's span that queued it
    seconds: Floats


def phase_times(rank: Rank, device: Device | None = None) -> PhaseTimes:
    """The device's time for each piece of the loop's work; by default, that of all devices."""
    spans = rank.spans
    if not rank.has_queue:
        return PhaseTimes(spans.start, spans.category, spans.seconds)
    work = device.work if device else DeviceWork.join(each.work for each in rank.timeline.devices)
    work = work[(work.queued > rank.start + SAME_INSTANT_S) & (work.queued <= rank.end + SAME_INSTANT_S)]
    launched = work.launched.clip(min=rank.start)
    category = spans.category[count_before(spans.start, launched, or_at=True) - 1]
    return PhaseTimes(launched, category, (work.end - np.maximum(work.start, launched)).clip(min=0))


def _summarise_calls(rank: Rank, calls: BlockingCalls[Any]) -> SyncSummary:
    return SyncSummary(len(calls.rows), calls.host_s, calls.idle_s, calls.sites(rank)[:SITES_LISTED])
