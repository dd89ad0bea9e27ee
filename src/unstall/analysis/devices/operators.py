"""The traces that `--trace` wrote, and their costliest operators. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unstall.timeline.process import Process
from unstall.timeline.table import Array

OPERATORS_LISTED = 20


@dataclass(frozen=True)
class OperatorSummary:
    """Means for one traced step, without the operators that it calls. `device_ms` is None if no kernel was seen."""

    name: str
    calls: float
    host_ms: float
    device_ms: float | None


@dataclass(frozen=True)
class TraceSummary:
    files: list[str]  # within the run's folder
    steps: int  # over all ranks and cycles
    operators: list[OperatorSummary]
    kernels: list[OperatorSummary]


def summarise_traces(processes: list[Process]) -> TraceSummary | None:
    traces = [trace for process in processes for trace in process.traces]
    steps = sum(trace.steps for trace in traces)
    if not steps:
        return None
    sums: dict[tuple[str, bool], Array] = {}
    for each in (operator for process in processes for operator in process.operators):
        key = each.name, each.is_kernel
        sums[key] = sums.get(key, 0) + np.array([each.calls, each.host_s * 1000, each.device_s * 1000]) / steps
    has_device = any(row[2] for row in sums.values())
    listed: dict[bool, list[OperatorSummary]] = {False: [], True: []}
    for (name, is_kernel), row in sorted(sums.items(), key=lambda item: (-item[1][2], -item[1][1])):
        calls, host, device = row.tolist()
        listed[is_kernel].append(OperatorSummary(name, calls, host, device if has_device else None))
    files = sorted(trace.file for trace in traces)
    return TraceSummary(files, steps, listed[False][:OPERATORS_LISTED], listed[True][:OPERATORS_LISTED])
