"""Memory or /dev/shm is on its way to running out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from unstall.analysis.host.usage import host_use, process_roles
from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.diagnosis import thresholds
from unstall.diagnosis.hazards.hazard import FoundHazard
from unstall.messages import message
from unstall.timeline.table import Array


def memory_growth(job: Job) -> Iterator[FoundHazard]:
    for rank in _one_a_host(job):
        monitor = rank.monitor
        if monitor is None:
            continue
        rows, roles = monitor.processes, process_roles(rank)
        # Caches and allocators fill at first, and workers may be long in starting before the first step.
        began, ready = float(rank.steps.time.min(initial=rank.end)), _ready_at(rank)
        rows = rows[(rows.time >= began + (rank.end - began) / 5) & (rows.time <= rank.end)]
        rows = rows.sorted_by(rows.pid)
        pids, firsts = np.unique(rows.pid, return_index=True)
        slopes = {}
        for pid, (first, last) in zip(pids.tolist(), itertools.pairwise([*firsts, len(rows)]), strict=True):
            own = rows[first:last]
            if not len(own := own[own.time >= ready.get(pid, -np.inf)]):
                continue
            smallest = min(
                thresholds.GROWTH_OF_THE_PROCESS * max(own.private[0], own.anonymous[0]),
                thresholds.GROWTH_OF_THE_MACHINE * monitor.machine.memory_limit,
            )
            # Pages that a forked worker copies on write show only in its private memory.
            slopes[pid] = max(_steady_slope(own.time, each, smallest) for each in (own.private, own.anonymous))
        growing = sorted((pid for pid in slopes if slopes[pid] > 0), key=lambda pid: -slopes[pid])
        if not growing:
            continue
        role, free = roles.get(growing[0], "process"), host_use(rank).memory_free_bytes
        evidence = [message("memory_growth.rate", role=role, pid=growing[0], a_minute=slopes[growing[0]] * 60)]
        evidence += [message("memory_growth.others", others=len(growing) - 1)] * (len(growing) > 1)
        if free is not None:
            evidence.append(message("memory_growth.runs_out", seconds=free / sum(slopes.values())))
        fix = message("memory_growth.in_worker" if role == "worker" else "memory_growth.in_loop")
        title = message("memory_growth.title", role=role)
        yield FoundHazard("memory_growth", title, evidence, fix, ranks=[rank.number])


def _ready_at(rank: Rank) -> dict[int, float]:
    """By pid, when each worker had imported, unpickled and opened its dataset."""
    ready = {}
    for loader in rank.loaders:
        workers = loader.workers[loader.workers.is_new & (loader.workers.process >= 0)]
        for process, time in zip(
            workers.process.tolist(), np.nan_to_num(workers.ready, nan=np.inf).tolist(), strict=True
        ):
            ready[rank.timeline.processes[process].pid] = time
    return ready


def _steady_slope(times: Array, nbytes: Array, smallest: float) -> float:
    """Bytes a second, or 0 unless the least in each quarter of the time rises, past all that the first one saw."""
    times, nbytes = times[nbytes >= 0], nbytes[nbytes >= 0]
    if len(times) < thresholds.FEWEST_MEMORY_SAMPLES:
        return 0.0
    quarters = np.array_split(np.arange(len(times)), 4)
    lowest = [rows[nbytes[rows].argmin()] for rows in quarters]
    rises = np.diff(nbytes[lowest])
    is_steady = nbytes[lowest[-1]] - nbytes[quarters[0]].max() > smallest and rises.min() >= rises.sum() / 8
    return float(rises.sum() / (times[lowest[-1]] - times[lowest[0]])) if is_steady else 0.0


def shm_pressure(job: Job) -> Iterator[FoundHazard]:
    for rank in _one_a_host(job):
        host = host_use(rank)
        with_workers = [loader for loader in rank.loaders if len(loader.workers) and len(loader.fetched)]
        if not with_workers or not host.shm_size_bytes or host.shm_free_bytes is None:
            continue
        ranks = sum(each.process.host == host.host for each in job.ranks)
        queued = ranks * sum(_bytes_in_flight(loader) for loader in with_workers)
        free, size = host.shm_free_bytes, host.shm_size_bytes
        if free < thresholds.FREE_SHM_SHARE * size or queued > thresholds.QUEUED_SHM_SHARE * size:
            yield FoundHazard(
                "shm_pressure",
                message("shm_pressure.title"),
                [message("shm_pressure.free", free=free, size=size, queued=queued)],
                message("shm_pressure.fix"),
                max(with_workers, key=_bytes_in_flight).name,
                [rank.number],
            )


def _bytes_in_flight(loader: Loader) -> float:
    batches = loader.settings.num_workers * (loader.settings.prefetch_factor or 0) + 1
    return float(batches * (loader.fetched.nbytes * (loader.fetched.tensors > 0)).mean())


def _one_a_host(job: Job) -> list[Rank]:
    return list({rank.process.host: rank for rank in reversed(job.detailed)}.values())
