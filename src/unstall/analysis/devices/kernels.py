"""The steps, kernels and operators of a profiler trace. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.analysis.devices.time import device_steps, occupancy
from unstall.analysis.loop.idle import gaps_of
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import count_by, sum_by, take
from unstall.timeline.codes import WorkKind
from unstall.timeline.device import Device
from unstall.timeline.intervals import clipped, overlap, union
from unstall.timeline.table import Array, Intervals
from unstall.timeline.traced import CallKind, KernelKind, Traced

LISTED = 20
STEPS_LISTED = 1000
# Launching a kernel takes the host about this long, so a shorter one cannot keep the device busy.
SHORT_KERNEL_S = 10e-6


@dataclass(frozen=True)
class StepTime:
    """The last four add up to `device_ms`, unless the step's device events were dropped."""

    host_ms: float
    device_ms: float | None = None  # from when the device finished the step before until it finished this one
    compute_ms: float | None = None
    exposed_communication_ms: float | None = None
    exposed_copy_ms: float | None = None
    idle_ms: float | None = None


@dataclass(frozen=True)
class KernelTotal:
    name: str
    kind: str
    calls: int
    device_s: float


@dataclass(frozen=True)
class OperatorTotal:
    """Without the operators that it calls."""

    name: str
    kind: str
    calls: int
    host_s: float
    device_s: float | None


@dataclass(frozen=True)
class KernelProfile:
    """Totals over the loop. Kernels on different streams may overlap, so they can add up to more than it."""

    by_step: list[StepTime]
    operators: list[OperatorTotal]
    kernels: list[KernelTotal]
    by_kind: dict[str, float] | None = None  # the device's seconds
    kernel_count: int | None = None  # without copies and memsets, as are the next two
    short_kernel_share: float | None = None  # of them, that took less than 10 microseconds
    full_fp32_s: float | None = None  # in matrix kernels that use no tensor cores


def kernel_profile(rank: Rank, device: Device | None) -> KernelProfile | None:
    """None unless the rank is from a trace."""
    if (traced := rank.timeline.traced) is None:
        return None
    steps = _by_step(rank, device)[:STEPS_LISTED]
    if device is None or device.kernels is None:
        return KernelProfile(steps, _operators(rank, traced, None), [])
    in_loop = (device.work.end >= rank.start) & (device.work.start < rank.end)
    work, kernels = device.work[in_loop], device.kernels[in_loop]
    seconds, is_kernel = clipped(work, rank.start, rank.end).seconds, work.kind != WorkKind.COPY
    keys, key = np.unique(kernels.name * len(KernelKind) + kernels.computes, return_inverse=True)
    counts, totals = count_by(key, len(keys)), sum_by(key, seconds, len(keys))
    top = []
    for row in np.argsort(-totals, kind="stable")[:LISTED]:
        name, kind = divmod(int(keys[row]), len(KernelKind))
        top.append(KernelTotal(traced.names[name], KernelKind(kind).name, int(counts[row]), float(totals[row])))
    return KernelProfile(
        steps,
        _operators(rank, traced, sum_by(kernels.call, seconds, len(traced.calls))),
        top,
        dict(zip(KernelKind.__members__, sum_by(kernels.computes, seconds, len(KernelKind)).tolist(), strict=True)),
        int(is_kernel.sum()),
        float(np.mean(work.seconds[is_kernel] < SHORT_KERNEL_S)) if is_kernel.any() else None,
        float(seconds[kernels.is_full_fp32].sum()),
    )


def _by_step(rank: Rank, device: Device | None) -> list[StepTime]:
    if device is None:
        return [StepTime(host) for host in (rank.steps.seconds * 1000).tolist()]
    steps, gaps = device_steps(rank, device), gaps_of(device, rank.start, rank.end)
    busy, idle = occupancy(device, steps), overlap(steps, union(gaps.host, gaps.queued, gaps.unknown))
    columns = rank.steps.seconds, steps.seconds, busy.compute, busy.communication, busy.copy, idle
    return [StepTime(*row) for row in (np.column_stack(columns) * 1000).tolist()]


def _operators(rank: Rank, traced: Traced, launched_s: Array | None) -> list[OperatorTotal]:
    """`launched_s` is the device time of the work that each call launched."""
    calls, count = traced.calls, len(traced.names)
    is_operator = calls.kind == int(CallKind.OPERATOR)
    operator, name = calls.innermost(is_operator), np.where(is_operator, calls.name, -1)
    seconds = clipped(Intervals(calls.start, calls.end), rank.start, rank.end).seconds * is_operator
    caller = take(name, take(operator, calls.parent, -1), -1)
    host = (sum_by(name, seconds, count) - sum_by(caller, seconds, count)).clip(min=0)
    on_device = np.zeros(count) if launched_s is None else sum_by(take(name, operator, -1), launched_s, count)
    counts, kinds = count_by(name[(calls.end >= rank.start) & (calls.start < rank.end)], count), np.zeros(count, int)
    kinds[calls.name] = calls.computes
    order = np.lexsort((-host, -on_device))
    return [
        OperatorTotal(
            traced.names[row],
            KernelKind(kinds[row]).name,
            int(counts[row]),
            float(host[row]),
            None if launched_s is None else float(on_device[row]),
        )
        for row in order[(counts + on_device)[order] > 0][:LISTED]
    ]
