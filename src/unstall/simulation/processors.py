"""The cores that a rank had, and what its training thread did with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unstall.analysis.host.usage import HostUse, cores_used, host_use
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.simulation.scenario import Cores
from unstall.timeline.model import MAIN
from unstall.timeline.process import Process
from unstall.timeline.table import Floats

# Less than this is the monitor, the launcher and rounding.
SMALLEST_NEIGHBOUR_CORES = 0.15
_MAX_NEIGHBOURS_A_CORE = 16
# With this share of the cores busy, a program may share its core with this many threads besides those of other workers.
_FULL_SHARE, _UNSEEN_RIVALS = 0.9, 3
POOL_THREADS = 1.5  # more threads than this at work are a pool


@dataclass(frozen=True)
class ThreadUse:
    """Seconds during the loop."""

    cpu: float
    run_queue: float
    other_threads_cpu: float

    @property
    def queueing(self) -> float:
        """Seconds of waiting for a core that went with each second on one."""
        return self.run_queue / self.cpu if self.cpu else 0.0

    @property
    def threads(self) -> float:
        """That work while the training thread does."""
        return 1 + self.other_threads_cpu / self.cpu if self.cpu else 1.0


@dataclass(frozen=True)
class Processors:
    host: HostUse
    cores: Cores
    given: int  # to the job when it was launched
    other_ranks: float  # the part of `cores.neighbours` that is this job's
    use: ThreadUse


def processors_of(rank: Rank) -> Processors:
    host, use = host_use(rank), _thread_use(rank)
    own, of_workers = _affinity(rank.timeline.processes[:1]), _affinity(rank.timeline.processes[1:])
    given = host.allowed_cores or len(own | of_workers) or 1
    count = min(len(own | of_workers) or given, host.quota_cores or np.inf)
    ours = cores_used(rank)
    queued = use.run_queue + sum(
        float(np.nansum(loader.fetched.run_queue)) for loader in rank.loaders if len(loader.workers)
    )
    queued += sum(float(queueing_of_programs(loader, host, count).sum()) for loader in rank.loaders)
    # Neighbours waited for cores as we did, so more of them were runnable than ran.
    runnable = min(1 + queued / rank.loop_s / ours if ours else 1, _MAX_NEIGHBOURS_A_CORE)
    other_ranks, foreign = (
        cores * runnable * min(1, count / given) if cores >= SMALLEST_NEIGHBOUR_CORES else 0.0
        for cores in ((host.job_cores or 0) - ours, host.foreign_cores)
    )
    has_pool = rank.device == "cpu" and torch_threads(rank) > 1 and use.threads > POOL_THREADS
    cores = Cores(count, min(count, len(of_workers) or count), other_ranks + foreign, has_pool)
    return Processors(host, cores, given, other_ranks, use)


def queueing_of_programs(loader: Loader, host: HostUse, cores: float) -> Floats:
    """For each fetch, the part of its blocked time in which its programs waited for a core. No counter tells this."""
    is_full = (host.busy_cores or 0) >= _FULL_SHARE * cores
    rivals = max(0.0, loader.worker_count / cores - 1) + _UNSEEN_RIVALS * is_full
    return np.minimum(np.nan_to_num(loader.batches.blocked), loader.batches.program_cpu * rivals)


def torch_threads(rank: Rank) -> int:
    environment = rank.process.environment
    return (environment and environment.torch_threads) or 1


def _affinity(processes: Sequence[Process]) -> set[int]:
    return {core for process in processes for core in process.affinity}


def _thread_use(rank: Rank) -> ThreadUse:
    usage = rank.timeline.cpu
    usage = usage[(usage.process == MAIN) & (usage.thread == rank.timeline.thread)]
    usage = usage.sorted_by(usage.time)
    inside = usage[(usage.time >= rank.start) & (usage.time <= rank.end)]
    # Start-up and shutdown are busy in their own way, so samples outside the loop are a last resort.
    if len(inside) > 1 and inside.time[-1] - inside.time[0] > rank.loop_s / 2:
        usage = inside
    if len(usage) < 2 or usage.time[-1] <= usage.time[0]:
        return ThreadUse(0, 0, 0)
    cpu, queued, process, ours = (
        max(0.0, float(np.nan_to_num(total[-1] - total[0]) / (usage.time[-1] - usage.time[0]) * rank.loop_s))
        for total in (usage.thread_cpu, usage.run_queue, usage.cpu, usage.own_cpu)
    )
    return ThreadUse(cpu, queued, max(0.0, process - cpu - ours))
