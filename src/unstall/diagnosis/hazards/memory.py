"""Memory or /dev/shm is on its way to running out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from unstall.analysis.host.usage import host_use, process_roles
from unstall.analysis.job import Job
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.results.findings import Hazard
from unstall.timeline.table import Array
from unstall.wording import counted, duration, size

SMALLEST_GROWTH_BYTES = 50e6
FEWEST_MEMORY_SAMPLES = 6
SMALLEST_FREE_SHM_SHARE = 0.1


def memory_growth(job: Job) -> Iterator[Hazard]:
    for rank in _one_a_host(job):
        monitor = rank.monitor
        if monitor is None:
            continue
        rows, roles = monitor.processes, process_roles(rank)
        # Caches and allocators fill at first.
        rows = rows[(rows.time >= rank.start + rank.loop_s / 5) & (rows.time <= rank.end)]
        rows = rows.sorted_by(rows.pid)
        pids, firsts = np.unique(rows.pid, return_index=True)
        slopes = {}
        for pid, (first, last) in zip(pids.tolist(), itertools.pairwise([*firsts, len(rows)]), strict=True):
            own = rows[first:last]
            # Pages that a forked worker copies on write show only in its private memory.
            slopes[pid] = max(_steady_slope(own.time, own.private), _steady_slope(own.time, own.anonymous))
        growing = sorted((pid for pid in slopes if slopes[pid] > 0), key=lambda pid: -slopes[pid])
        if not growing:
            continue
        role, free = roles.get(growing[0], "process"), host_use(rank).memory_free_bytes
        evidence = [f"The {role} (process {growing[0]}) grows steadily by {size(slopes[growing[0]] * 60)} a minute."]
        evidence += [f"So do {counted(len(growing) - 1, 'other process', 'other processes')}."] * (len(growing) > 1)
        if free is not None:
            evidence.append(f"At that rate memory runs out in {duration(free / sum(slopes.values()))}.")
        fix = (
            "Keep the dataset's index in arrays, since touching Python objects copies their pages; bound any cache."
            if role == "worker"
            else "Look for a list that keeps batches, or losses without .detach() or .item()."
        )
        yield Hazard("memory_growth", f"The {role}'s memory keeps growing", evidence, fix, ranks=[rank.number])


def _steady_slope(times: Array, nbytes: Array) -> float:
    """Bytes a second, or 0 unless the least in each quarter of the time rises, past all that the first one saw."""
    times, nbytes = times[nbytes >= 0], nbytes[nbytes >= 0]
    if len(times) < FEWEST_MEMORY_SAMPLES:
        return 0.0
    quarters = np.array_split(np.arange(len(times)), 4)
    lowest = [rows[nbytes[rows].argmin()] for rows in quarters]
    rises = np.diff(nbytes[lowest])
    is_steady = (
        nbytes[lowest[-1]] - nbytes[quarters[0]].max() >= SMALLEST_GROWTH_BYTES and rises.min() >= rises.sum() / 8
    )
    return float(rises.sum() / (times[lowest[-1]] - times[lowest[0]])) if is_steady else 0.0


def shm_pressure(job: Job) -> Iterator[Hazard]:
    for rank in _one_a_host(job):
        host = host_use(rank)
        with_workers = [loader for loader in rank.loaders if len(loader.workers) and len(loader.fetched)]
        if not with_workers or not host.shm_size_bytes or host.shm_free_bytes is None:
            continue
        ranks = sum(each.process.host == host.host for each in job.ranks)
        queued = ranks * sum(_bytes_in_flight(loader) for loader in with_workers)
        if host.shm_free_bytes < SMALLEST_FREE_SHM_SHARE * host.shm_size_bytes or queued > 0.8 * host.shm_size_bytes:
            yield Hazard(
                "shm_pressure",
                "/dev/shm is close to full, which kills workers with a bus error",
                [
                    f"As little as {size(host.shm_free_bytes)} of {size(host.shm_size_bytes)} was free, "
                    f"and full prefetch queues hold {size(queued)}."
                ],
                "Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor.",
                max(with_workers, key=_bytes_in_flight).name,
                [rank.number],
            )


def _bytes_in_flight(loader: Loader) -> float:
    batches = loader.settings.num_workers * (loader.settings.prefetch_factor or 0) + 1
    return float(batches * (loader.fetched.nbytes * (loader.fetched.tensors > 0)).mean())


def _one_a_host(job: Job) -> list[Rank]:
    return list({rank.process.host: rank for rank in reversed(job.detailed)}.values())
