"""Workers or the model's threads are ready to run, but something that can be removed keeps them off the cores."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unstall.analysis.host.usage import training_processes
from unstall.analysis.loaders.loader import Loader
from unstall.analysis.rank import Rank
from unstall.analysis.stacks.profile import Profile
from unstall.diagnosis import thresholds
from unstall.diagnosis.attribution import Attribution, Fix, Gain
from unstall.diagnosis.context import LoaderContext, RankContext
from unstall.diagnosis.remainder import Portion
from unstall.messages import Message, message
from unstall.settings import Setting
from unstall.simulation.processors import processors_of, torch_threads
from unstall.simulation.scenario import Scenario

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Of the CPU time of a pool with too few cores, the part that is work and not spinning: likely, and at least.
# No recording tells the two apart, so the range of the gain reaches down to none.
_WORKING_SHARES = (0.7, 0.1)


class _Limit(NamedTuple):
    without: Scenario  # this limit, and those before it
    evidence: Message
    advice: Message


def cpu_contention(context: LoaderContext) -> Iterator[Attribution]:
    queued = context.loader.queued_share
    if queued < thresholds.QUEUED_SHARE or not (limits := list(_limits(context, context.fixed))):
        return
    savings = np.diff([0, *(context.saving(limit.without) for limit in limits)])
    named = [limits[at] for at in np.argsort(-savings) if savings[at] >= thresholds.NAMED_LIMIT_SHARE * savings.max()]
    alone = list(_limits(context, context.replay.recorded))[-1].without
    gain, has_pool = context.gain(alone), alone.setups[context.number].single_threaded
    if has_pool and limits[-1] not in named:  # the fix's variables are for this limit, however little it saves now
        named.append(limits[-1])
    if gain and has_pool:  # the pool may have been doing real work
        gain = dataclasses.replace(gain, low=min(1.0, gain.low))
    advice = message("fix.all", parts=[limit.advice for limit in named])
    yield context.attribute(
        "cpu_contention",
        message("cpu_contention.title", loader=context.label),
        limits[-1].without,
        context.waits_in("sampling", "collating"),
        [message("cpu_contention.queued", share=queued), *(limit.evidence for limit in named)],
        Fix(advice, gain, variables=_ONE_THREAD if has_pool else {}),
    )


def _limits(context: LoaderContext, start: Scenario) -> Iterator[_Limit]:
    processors, scenario = context.replay.processors, start
    host, cores, given = processors.host, processors.cores, processors.given
    allowed = min(given, host.quota_cores or given)
    if cores.for_workers < allowed:
        scenario = scenario.with_cores(count=allowed, for_workers=allowed)
        evidence = message("cpu_contention.affinity", pinned=cores.for_workers, given=given)
        yield _Limit(scenario, evidence, message("cpu_contention.unpin"))
    if allowed < given and (host.throttled_s or 0) >= thresholds.THROTTLED_SHARE * context.rank.loop_s:
        scenario = scenario.with_cores(count=given, for_workers=given)
        evidence = message("cpu_contention.quota", allowed=allowed, seconds=host.throttled_s)
        yield _Limit(scenario, evidence, message("cpu_contention.raise_quota"))
    if host.foreign_cores >= thresholds.FOREIGN_SHARE * given:
        scenario = scenario.with_cores(neighbours=processors.other_ranks)
        evidence = message("cpu_contention.neighbours", used=host.foreign_cores, given=given)
        yield _Limit(scenario, evidence, message("cpu_contention.stop_neighbours"))
    if context.costs.share_without_pool < 1:
        scenario = scenario.with_setup(context.number, single_threaded=True)
        yield _Limit(scenario, message("cpu_contention.pools", given=given), message("cpu_contention.one_thread"))
    machine, queued = host.machine_cores or given, context.loader.queued_share
    if scenario is start and given < machine and queued >= thresholds.QUEUED_SHARE_FOR_AN_ALLOCATION:
        more = min(machine, max(given, context.setup.workers) + 1)
        yield _Limit(
            scenario.with_cores(count=more, for_workers=more),
            message("cpu_contention.allocation", given=given, machine=machine),
            message("cpu_contention.allocate", cores=more),
        )


def too_many_threads(context: RankContext) -> Iterator[Attribution]:
    """A model on the CPU takes every core, though other training processes or its own workers need some."""
    rank, processors = context.rank, processors_of(context.rank)
    use, cores, threads = processors.use, processors.cores, torch_threads(rank)
    if not cores.model_has_pool or use.queueing < thresholds.QUEUED_SHARE:
        return
    processes, fetched = training_processes(rank), (each.fetched for each in rank.loaders if len(each.workers))
    workers = sum(float(np.nansum(each.cpu + each.helper_cpu)) for each in fetched) / rank.loop_s
    fitting = max(1, round(cores.count / processes - workers))
    if fitting >= threads:
        return
    busy = rank.loop_s - rank.lost_s
    # The training thread waits for a core, and as long again for the pool's other threads to get one.
    now = min(busy, use.cpu + 2 * use.run_queue)
    cpu = (use.cpu + use.other_threads_cpu) * min(1.0, busy / (use.cpu + use.run_queue))
    runnable = processes * (fitting + workers) + cores.neighbours - processors.other_ranks
    if_all_is_work = cpu / min(fitting, use.threads) * max(1.0, runnable / cores.count)
    undisturbed = _undisturbed_step_s(rank, threads)
    if undisturbed:
        if_all_is_work = min(if_all_is_work, undisturbed * threads / fitting * len(rank.steps))
    # A faster model soon waits for its workers.
    spare = rank.loop_s - sum(_fetching_s(each) for each in rank.loaders)
    shares = (_WORKING_SHARES[0], 1 / threads) if undisturbed else _WORKING_SHARES
    likely, most = (max(0.0, min(now - share * if_all_is_work, spare)) for share in (shares[0], min(shares)))
    evidence = [
        message("cpu_contention.threads", threads=threads, cores=cores.count, share=use.run_queue / rank.loop_s)
    ]
    evidence += [message("cpu_contention.processes", processes=processes)] * (processes > 1)
    evidence += [message("cpu_contention.workers", cores=workers)] * (workers >= thresholds.NOTICEABLE_FOREIGN_CORES)
    evidence += [message("cpu_contention.undisturbed", seconds=undisturbed)] if undisturbed else []
    fix = Fix(
        message("cpu_contention.fewer_threads", threads=fitting),
        Gain.from_savings(rank.loop_s, likely, 0, most),
        settings=[Setting("threads", fitting)],
    )
    title = message("cpu_contention.model_title")
    yield Attribution("cpu_contention", title, likely, Portion(), Profile(), evidence, fix, is_shared=True)


def _undisturbed_step_s(rank: Rank, threads: int) -> float | None:
    """The model's time in steps that had the cores to themselves, if that shows the others to be mostly spinning."""
    steps = rank.steps.usual
    seconds = np.sort(steps.seconds - steps.lost)
    if len(seconds) < thresholds.FEWEST_STEPS:
        return None
    fast = float(seconds[1])  # the very fastest may be an epoch's last, short batch
    return fast if fast * threads * thresholds.SPINNING_TIMES < np.median(seconds) else None


def _fetching_s(loader: Loader) -> float:
    """The least time in which its workers can make its batches."""
    return float(np.nansum(loader.fetched.cpu)) / loader.worker_count if loader.worker_count else 0.0
