"""What a reader must know about the recording itself: what is missing from it, and why."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices.gpus import own_gpu
from unstall.analysis.devices.operators import trace_caveats
from unstall.analysis.host.usage import NOTICEABLE_STEAL, host_use
from unstall.analysis.job import Job
from unstall.analysis.layers.profile import layer_caveats
from unstall.analysis.loop.host_time import profiling_s
from unstall.analysis.ranks.failure import ended_programs
from unstall.settings import parse_settings
from unstall.timeline.codes import ThreadState
from unstall.wording import counted, duration, percent, ranks_named

# A killed worker loses its last moments; more unlinked batches than this were never recorded.
_MISSING_BATCHES_SHARE = 0.5
_PROFILING_SHARE = 0.02
_COMPUTING_SHARE = 0.05
SPENT_PROFILING = "went to --trace or --layers"
_MOST_RANKS = 1 << 20


def is_complete(job: Job) -> bool:
    """Whether every rank's recording is there from its first record to its last."""
    return (
        len(job.ranks) == job.ranks[0].world_size
        and not job.damage
        and all(rank.process.ended and not rank.process.dropped_records for rank in job.ranks)
    )


def caveats(job: Job) -> list[str]:
    return list(
        dict.fromkeys(
            [
                *([] if job.is_timed else [untimed_reason(job)]),
                *_about_the_ending(job),
                *job.damage,
                *_about_gaps(job),
                *_about_threads(job),
                *_about_the_cap(job),
                *_about_the_host(job),
                *_about_loaders(job),
                *_about_devices(job),
            ]
        )
    )


def untimed_reason(job: Job) -> str:
    device = next(rank.device for rank in job.ranks if not rank.is_timed)
    return (
        f"The job runs on {device}, a device that unstall cannot time. It may go on working while the host waits, so "
        "lost time, its causes, layer times and predictions are unknown. All times and rates are the host's, which may "
        "run ahead of it."
    )


def _about_the_ending(job: Job) -> Iterator[str]:
    ranks = job.ranks
    yield from (f"The job was ended {each.process.stopped}." for each in ranks if each.process.stopped)
    if programs := ended_programs(job):
        yield f"To stop the job at its limit, unstall had to end these programs: {', '.join(programs)}."
    unended, world_size = [each.number for each in ranks if not each.process.ended], ranks[0].world_size
    if len(unended) == len(ranks) and ranks[0].exit:
        yield "The job ended without closing its recording, so its last half second may be missing."
    elif len(unended) == len(ranks):
        yield "The recording has no end: the job is still running, or was killed. This covers what it had written."
    elif unended:
        yield f"The recording of {ranks_named(unended)} has no end: that is still running, or was killed."
    if len(ranks) < world_size:
        missing = sorted(set(range(min(world_size, _MOST_RANKS))) - {rank.number for rank in ranks})
        yield (
            f"Only {len(ranks)} of {world_size} ranks are here, and not {ranks_named(missing)}: "
            "give `unstall report` each host's folder, or see why they never trained."
        )
    attempts = sorted({each.placement.attempt for each in ranks + job.others})
    if len(attempts) > 1:
        place = attempts.index(ranks[0].placement.attempt) + 1
        yield f"The job was started {len(attempts)} times. This covers its longest attempt, number {place}."
    if others := [other for other in job.others if other.placement.attempt == ranks[0].placement.attempt]:
        longest = duration(max(other.loop_s for other in others))
        yield f"{counted(len(others), 'other process', 'other processes')} also ran a loop (up to {longest}), left out."


def _about_gaps(job: Job) -> Iterator[str]:
    for process in job.processes:
        yield from (f"The {note.probe} hook failed and was off: {note.message}" for note in process.problems)
    if dropped := sum(process.dropped_records for process in job.processes):
        yield f"{counted(dropped, 'record')} were dropped because the disk was too slow; that time is in `other`."
    if not any(rank.has_model for rank in job.ranks):
        yield "No model was seen, so each batch counts as a step and no time counts as useful work."
    if any(rank.launcher is None for rank in job.ranks):
        yield "No monitor ran on a host of this job, so its CPU, memory and disk figures are unknown."
    if not any(rank.loader_stats for rank in job.ranks):
        yield "No DataLoader was seen, so samples a second are unknown: wrap any other loader in unstall.batches()."


def _about_threads(job: Job) -> Iterator[str]:
    rank = job.lead
    if others := rank.timeline.steps_of_other_threads:
        yield f"{counted(len(others), 'other thread')} also trained ({counted(sum(others), 'step')}), left out."
    if rank.timeline.thread != rank.process.pid:
        samples = rank.sampled
        if samples.weight[samples.state == ThreadState.ON_CPU].sum() >= _COMPUTING_SHARE * rank.loop_s:
            yield (
                "The loop ran outside the main thread, where a line that computes can be mistaken for the next one "
                "that calls into torch or numpy. Lines in loader workers are not affected."
            )


def _about_the_cap(job: Job) -> Iterator[str]:
    rank = max(job.detailed, key=lambda rank: rank.totals.seconds)
    if not (later := rank.totals).seconds:
        return
    if not job.is_timed:
        yield f"The cap on disk (--max-disk) was reached {duration(rank.loop_s)} in; loaders cover that first part."
        return
    yield (
        f"The cap on disk (--max-disk) was reached {duration(rank.loop_s)} into the loop. The counts and the ledger "
        f"cover all of it; causes, lines and loaders cover that first part, which waited "
        f"{percent(rank.lost_s / rank.loop_s)} of the time. "
        f"The rest waited {percent(later.lost.sum() / later.seconds)}."
    )
    start, end, lost = np.array([[rank.end], [rank.end + later.seconds], [later.lost.sum()]])
    for hot in rank.stacks.spread(start, end, lost).hottest()[:1]:
        yield f"After the cap, the trainer was most often found waiting at {hot.where.file}:{hot.where.line}."


def _about_the_host(job: Job) -> Iterator[str]:
    if (stolen := max(host_use(rank).stolen_share for rank in job.detailed)) >= NOTICEABLE_STEAL:
        yield (
            f"The virtual machine's host took its cores away for {percent(stolen)} of the time. That slows the job, "
            "and can make computing look like waiting for I/O."
        )


def _about_loaders(job: Job) -> Iterator[str]:
    for rank in job.ranks:
        for loader in rank.loader_stats:
            if loader.unrecorded_share > _MISSING_BATCHES_SHARE:
                yield (
                    f"The workers of the {loader.name} loader left no record (they may have started before recording "
                    "did), so what they spent their time on is unknown."
                )
            elif not loader.knows_run_queue:
                yield "This system does not tell how long a thread waits for a core, so that time counts as blocked."
    if job.launch:
        applied = {name for each in job.ranks for loader in each.loader_stats for name in loader.settings.overrides}
        names = {loader.name for rank in job.ranks for loader in rank.loader_stats}
        for setting in parse_settings(job.launch.settings):
            if setting.name not in applied or not any(map(setting.is_for, names)):
                yield f"--set {setting} was applied to no loader (this job has: {', '.join(sorted(names)) or 'none'})."


def _about_devices(job: Job) -> Iterator[str]:
    for rank in job.detailed:
        yield from trace_caveats(rank.process)
        yield from layer_caveats(rank)
        if rank.has_queue and any(note.probe == "device" for note in rank.process.problems):
            yield "From the device probe's failure on, which waits idled the device is unknown: none counts as lost."
        if rank.device == "cuda" and rank.monitor is not None and own_gpu(rank) is None:
            failure = rank.monitor.why_no_gpus
            reason = f"NVML is not usable ({failure})" if failure else "NVML lists no GPU with the job's UUID"
            yield f"{reason}, so GPU utilisation is unknown."
    profiling = profiling_s(job.lead.spans)
    if profiling >= _PROFILING_SHARE * job.loop_s:
        yield f"{duration(profiling)} of the loop {SPENT_PROFILING}; it is in `other`, and is not lost time."
