"""What a reader must know about the recording itself: what is missing from it, and why."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from unstall.analysis.devices.gpus import gpu_use, own_gpu
from unstall.analysis.devices.time import device_time
from unstall.analysis.host.usage import host_use
from unstall.analysis.job import Job
from unstall.analysis.loop.host_time import profiling_s
from unstall.analysis.rank import Rank
from unstall.analysis.ranks.failure import ended_programs
from unstall.diagnosis import thresholds
from unstall.messages import Message, message
from unstall.settings import Setting, parse_settings
from unstall.timeline.codes import ThreadState
from unstall.timeline.model import Data

_MOST_RANKS = 1 << 20


def caveats(job: Job) -> Iterator[Message]:
    if not job.is_timed:
        yield untimed_reason(job)
    if job.is_traced:
        yield from _about_the_trace(job)
    else:
        yield from _about_the_ending(job)
    yield from (message("note.damage", text=text) for text in job.damage)
    if job.is_traced:
        return
    for about in (_about_gaps, _about_threads, _about_the_cap, _about_the_host, _about_loaders):
        yield from about(job)
    yield from _about_devices(job)
    yield from _about_profiling(job)


def untimed_reason(job: Job) -> Message:
    if job.is_traced:
        return message("note.trace_untimed")
    return message("note.untimed", device=next(rank.device for rank in job.ranks if not rank.is_timed))


def _about_the_trace(job: Job) -> Iterator[Message]:
    if len(job.ranks) < (world_size := job.ranks[0].world_size):
        yield message("note.trace_missing_ranks", here=len(job.ranks), world_size=world_size)
    if job.others:
        yield message("note.other_traces", traces=len(job.others))
    rank = job.detailed[0]
    if rank.timeline.traced and not rank.timeline.traced.has_step_marks:
        yield message("note.steps_by_update" if rank.updates else "note.one_step")
    if Data.LOADER_CALLS in rank.unknown:
        yield message("note.no_operators")
    devices = [device for rank in job.detailed for device in rank.timeline.devices]
    if seconds := max((float(device.unrecorded.seconds.sum()) for device in devices), default=0):
        yield message("note.unrecorded_device", seconds=seconds)


def _about_the_ending(job: Job) -> Iterator[Message]:
    ranks = job.ranks
    yield from (message("note.stopped", reason=each.process.stopped) for each in ranks if each.process.stopped)
    if programs := ended_programs(job):
        yield message("note.ended_programs", programs=programs)
    unended, world_size = [each.number for each in ranks if not each.process.ended], ranks[0].world_size
    if len(unended) == len(ranks):
        yield message("note.unclosed" if ranks[0].exit else "note.no_end")
    elif unended:
        yield message("note.ranks_without_end", ranks=unended)
    if len(ranks) < world_size:
        missing = sorted(set(range(min(world_size, _MOST_RANKS))) - {rank.number for rank in ranks})
        yield message("note.missing_ranks", here=len(ranks), world_size=world_size, missing=missing)
    attempt, attempts = ranks[0].placement.attempt, sorted({each.placement.attempt for each in ranks + job.others})
    if len(attempts) > 1:
        yield message("note.attempts", attempts=len(attempts), number=attempts.index(attempt) + 1)
    if job.trains_apart:
        yield message("note.trains_apart", processes=len(ranks))
    if others := [other for other in job.others if other.placement.attempt == attempt]:
        yield message("note.other_loops", processes=len(others), seconds=max(other.loop_s for other in others))


def _about_gaps(job: Job) -> Iterator[Message]:
    for problem in (each for process in job.processes for each in process.problems):
        yield message("note.compaction" if problem.probe == "compaction" else "note.hook_failed", problem=problem)
    if dropped := sum(process.dropped_records for process in job.processes):
        yield message("note.dropped", records=dropped)
    if not any(rank.has_model for rank in job.ranks):
        yield message("note.no_model")
    if any(rank.launcher is None for rank in job.ranks):
        yield message("note.no_monitor")
    if not any(rank.loader_stats for rank in job.ranks):
        yield message("note.no_loader")


def _about_threads(job: Job) -> Iterator[Message]:
    rank = job.lead
    if others := rank.timeline.steps_of_other_threads:
        yield message("note.other_threads", threads=len(others), steps=sum(others))
    if rank.timeline.thread != rank.process.pid:
        samples = rank.sampled
        if samples.weight[samples.state == ThreadState.ON_CPU].sum() >= thresholds.COMPUTING_SHARE * rank.loop_s:
            yield message("note.not_main_thread")


def _about_the_cap(job: Job) -> Iterator[Message]:
    if (earlier := job.lead.earlier).seconds:
        yield message("note.compacted", seconds=job.lead.loop_s)
        if job.is_timed:
            before, since = earlier.lost.sum() / earlier.seconds, job.lead.lost_s / job.lead.loop_s
            yield message("note.compacted_waiting", seconds=earlier.seconds, earlier=before, later=since)
    rank = max(job.detailed, key=lambda rank: rank.totals.seconds)
    if not (later := rank.totals).seconds:
        return
    if not job.is_timed:
        yield message("note.cap_untimed", seconds=rank.loop_s)
        return
    yield message(
        "note.cap", seconds=rank.loop_s, before=rank.lost_s / rank.loop_s, after=later.lost.sum() / later.seconds
    )
    start, end, lost = np.array([[rank.end], [rank.end + later.seconds], [later.lost.sum()]])
    for hot in rank.stacks.spread(start, end, lost).hottest()[:1]:
        yield message("note.after_cap", where=hot.where)


def _about_the_host(job: Job) -> Iterator[Message]:
    if (stolen := max(host_use(rank).stolen_share for rank in job.detailed)) >= thresholds.NOTICEABLE_STEAL:
        yield message("note.stolen", share=stolen)


def _about_loaders(job: Job) -> Iterator[Message]:
    loaders = [loader for rank in job.ranks for loader in rank.loader_stats]
    for loader in loaders:
        if loader.unrecorded_share > thresholds.UNRECORDED_SHARE:
            yield message("note.unrecorded_workers", name=loader.name)
        elif not loader.knows_run_queue:
            yield message("note.no_run_queue")
    names = sorted({loader.name for loader in loaders})
    for setting in unapplied_settings(job):
        if setting.is_for_loaders:
            yield message("note.unapplied", setting=setting, loaders=names or message("note.none"))
        else:
            yield message("note.unswitched", setting=setting, name=setting.name)


def unapplied_settings(job: Job) -> list[Setting]:
    """Those of `--set` that changed nothing."""
    loaders = [loader for rank in job.ranks for loader in rank.loader_stats]
    switched = {each.name for rank in job.ranks for each in rank.process.switched}
    return [
        setting
        for setting in parse_settings(job.launch.settings if job.launch else [])
        if setting.name not in switched
        and not any(setting.is_for(each.name) and setting.name in each.settings.overrides for each in loaders)
    ]


def _about_devices(job: Job) -> Iterator[Message]:
    for rank in job.detailed:
        if rank.has_queue and any(each.probe == "device" for each in rank.process.problems):
            yield message("note.device_hook_failed")
        if rank.device == "cuda" and rank.monitor is not None and own_gpu(rank) is None:
            failure = rank.monitor.why_no_gpus
            yield message("note.no_nvml", failure=failure) if failure else message("note.gpu_not_listed")
    yield from islice((note for rank in job.detailed for note in _against_nvml(rank)), 1)


def _against_nvml(rank: Rank) -> Iterator[Message]:
    """NVML counts kernels of any process, those that communicate too, and no copies."""
    if rank.monitor is None or not rank.timeline.has_queue_samples or rank.loop_s < thresholds.SHORTEST_NVML_LOOP_S:
        return
    for device in rank.timeline.devices:
        if (gpu := own_gpu(rank, device.info)) and (
            use := gpu_use(rank.monitor, gpu, rank.start, rank.end).utilization
        ):
            times = device_time(rank, device)
            ours = ((times.compute_s or 0) + (times.exposed_communication_s or 0)) / rank.loop_s
            if use.mean - ours > thresholds.NVML_DISAGREES_BY:
                yield message("note.nvml_higher", index=device.info.index, ours=ours, theirs=use.mean)
            elif ours - use.mean > thresholds.NVML_DISAGREES_BY:
                yield message("note.nvml_lower", index=device.info.index, ours=ours, theirs=use.mean)


def _about_profiling(job: Job) -> Iterator[Message]:
    for rank in job.detailed:
        process, asked, layers = rank.process, rank.process.asked, rank.timeline.layers
        if process.has_own_profiler:
            yield message("note.own_profiler")
        elif asked and asked.trace_from and process.ended and not process.traces:
            yield message("note.no_trace", step=asked.trace_from)
        if asked and asked.layers and process.ended and not len(layers.steps):
            yield message("note.no_layers")
        yield from (message("note.unmatched_option", option=option) for option in layers.unmatched_options)
    if (seconds := profiling_s(job.lead.spans)) >= thresholds.PROFILING_SHARE * job.loop_s:
        yield message("note.profiling", seconds=seconds)
