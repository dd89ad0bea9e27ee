"""What the recording itself cost. Field names are keys of `report --json`."""

from __future__ import annotations

from dataclasses import dataclass

from unstall.analysis.host.growth import growth_by
from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import profiling_s
from unstall.analysis.rank import Rank
from unstall.timeline.arrays import median, without_nan


@dataclass(frozen=True)
class OwnCost:
    """Of one rank, over the part of its loop that was recorded in detail; the bytes are the whole run's."""

    step_us: float | None  # in hooks on the training thread: the median of the steps on which they were timed
    loop_share: float | None  # those hooks, with the work for --trace and --layers
    background_cores: float | None  # the threads that sample and write, in the rank and its workers
    disk_bytes: int


def own_cost(job: Job, rank: Rank) -> OwnCost:
    timeline, cpu = rank.timeline, rank.timeline.cpu
    a_step, profiling = median(timeline.hook_times.took), profiling_s(rank.spans)
    known = without_nan(growth_by(cpu.process, cpu.time, cpu.own_cpu, len(timeline.processes), rank.start, rank.end))
    return OwnCost(
        None if a_step is None else a_step * 1e6,
        None if a_step is None else (a_step * len(rank.steps) + profiling) / rank.loop_s,
        max(0.0, float(known.sum())) / rank.loop_s if len(known) else None,
        sum(process.recorded_bytes for process in job.processes),
    )
