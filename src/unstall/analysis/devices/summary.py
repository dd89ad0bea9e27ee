"""What one rank's device did. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from unstall.analysis.devices.gpus import GpuUse, gpu_use, own_gpu
from unstall.analysis.devices.memory import MemoryUse, memory_use
from unstall.analysis.devices.syncs import BlockingCalls, Site, blocking_calls
from unstall.analysis.loop.host_time import by_category
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_before
from unstall.timeline.codes import MODEL_CATEGORIES, SAME_INSTANT_S, Category
from unstall.timeline.device import DeviceWork
from unstall.timeline.table import Codes, Floats, Table

SITES_LISTED = 10


@dataclass(frozen=True)
class SyncSummary:
    count: int  # a lower bound: those inside operators are not seen
    host_s: float
    idle_s: float
    sites: list[Site]


@dataclass(frozen=True)
class TransferSummary(SyncSummary):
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
    syncs: SyncSummary | None = None
    transfers: TransferSummary | None = None
    memory: MemoryUse | None = None
    gpu: GpuUse | None = None


def summarise_device(rank: Rank) -> DeviceSummary:
    if not rank.has_queue:
        return DeviceSummary(rank.number, rank.device, rank.is_timed, memory=memory_use(rank, None))
    device, hidden, gpu = rank.timeline.device_info, rank.host_time - rank.lost, own_gpu(rank)
    syncs, copies = blocking_calls(rank, rank.spans.lost)
    phases = phase_times(rank)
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
        memory=memory_use(rank, device.memory),
        gpu=gpu_use(rank.monitor, gpu, rank.start, rank.end) if rank.monitor and gpu else None,
    )


@dataclass(frozen=True, eq=False)
class PhaseTimes(Table):
    launched: Floats
    category: Codes  # of the host's span that queued it
    seconds: Floats


def phase_times(rank: Rank) -> PhaseTimes:
    """The device's time for each piece of the loop's work."""
    spans = rank.spans
    if not rank.has_queue:
        return PhaseTimes(spans.start, spans.category, spans.seconds)
    work = DeviceWork.join(device.work for device in rank.timeline.devices)
    work = work[(work.queued > rank.start + SAME_INSTANT_S) & (work.queued <= rank.end + SAME_INSTANT_S)]
    launched = work.launched.clip(min=rank.start)
    category = spans.category[count_before(spans.start, launched, or_at=True) - 1]
    return PhaseTimes(launched, category, (work.end - np.maximum(work.start, launched)).clip(min=0))


def _summarise_calls(rank: Rank, calls: BlockingCalls[Any]) -> SyncSummary:
    host, idle = float(calls.rows.seconds.sum()), float(calls.idle.sum())
    return SyncSummary(len(calls.rows), host, idle, calls.sites(rank)[:SITES_LISTED])
