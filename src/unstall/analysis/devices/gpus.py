"""What NVML said of a host's GPUs. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.rank import Rank
from unstall.timeline.facts import DeviceInfo, Gpu
from unstall.timeline.host import Monitor
from unstall.timeline.table import Array


@dataclass(frozen=True)
class Readings:
    mean: float
    median: float
    min: float
    max: float
    p95: float
    p99: float


@dataclass(frozen=True)
class GpuUse:
    """Of the whole GPU, whoever uses it. Utilisation is the share of time in which any kernel ran."""

    uuid: str
    model: str
    samples: int
    utilization: Readings | None
    memory_bytes: Readings | None


def own_gpu(rank: Rank, device: DeviceInfo | None = None) -> Gpu | None:
    device, gpus = device or rank.timeline.device_info, rank.monitor.gpus if rank.monitor else ()
    if device.uuid is None:
        return gpus[0] if len(gpus) == 1 and device.name == "cuda" else None
    # NVML puts `GPU-` or `MIG-` in front.
    return next((gpu for gpu in gpus if gpu.uuid.lower().endswith(device.uuid.lower())), None)


def gpu_use(monitor: Monitor, gpu: Gpu, start: float, end: float) -> GpuUse:
    rows = monitor.gpu_readings
    own = rows[(rows.time >= start) & (rows.time <= end) & (rows.gpu == gpu.id)]
    weights = np.gradient(own.time) if len(own) > 1 else np.ones(len(own))  # samples get rarer as a job ages
    readings = (_readings(values, weights) for values in (own.utilization / 100, own.memory))
    return GpuUse(gpu.uuid, gpu.model, len(own), *readings)


def _readings(values: Array, weights: Array) -> Readings | None:
    known = np.flatnonzero(values >= 0)
    if not len(known):
        return None
    order = known[np.argsort(values[known])]
    values, weights = values[order].astype(float), weights[order]
    median, p95, p99 = values[np.searchsorted(np.cumsum(weights), np.array([0.5, 0.95, 0.99]) * weights.sum())].tolist()
    return Readings(float(np.average(values, weights=weights)), median, float(values[0]), float(values[-1]), p95, p99)
