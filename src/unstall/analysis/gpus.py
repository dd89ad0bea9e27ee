"""What NVML said of a host's GPUs. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.store.columns import Array
from unstall.store.reader import ProcessLog
from unstall.store.tables import GPUS
from unstall.timeline import facts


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


def gpu_use(monitor: ProcessLog, start: float, end: float) -> list[GpuUse]:
    """For every GPU of the monitor's host, between two instants."""
    rows = monitor.rows(GPUS)
    rows = rows[(rows.time >= start) & (rows.time <= end)]
    uses = []
    for gpu in monitor.notes(facts.Gpu):
        own = rows[rows.gpu == gpu.id]
        weights = np.gradient(own.time) if len(own) > 1 else np.ones(len(own))  # samples get rarer as a job ages
        readings = (_readings(values, weights) for values in (own.utilization / 100, own.memory))
        uses.append(GpuUse(gpu.uuid, gpu.model, len(own), *readings))
    return uses


def is_same_gpu(torch_uuid: str, nvml_uuid: str) -> bool:
    """NVML puts `GPU-` or `MIG-` in front."""
    return nvml_uuid.lower().endswith(torch_uuid.lower())


def _readings(values: Array, weights: Array) -> Readings | None:
    known = np.flatnonzero(values >= 0)
    if not len(known):
        return None
    order = known[np.argsort(values[known])]
    values, weights = values[order].astype(float), weights[order]
    median, p95, p99 = values[np.searchsorted(np.cumsum(weights), np.array([0.5, 0.95, 0.99]) * weights.sum())].tolist()
    return Readings(float(np.average(values, weights=weights)), median, float(values[0]), float(values[-1]), p95, p99)
