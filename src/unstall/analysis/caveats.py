"""What a reader must know about the recording itself: what is missing from it, and why."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from unstall.analysis.devices import own_gpu
from unstall.analysis.failure import ended_programs
from unstall.analysis.job import Job
from unstall.analysis.layers import layer_caveats
from unstall.analysis.ledger import profiling_s
from unstall.analysis.machine import NOTICEABLE_STEAL, host_use
from unstall.analysis.traces import trace_caveats
from unstall.settings import parse_settings
from unstall.store import notes
from unstall.store.tables import STEPS
from unstall.timeline import facts
from unstall.timeline.codes import Activity, ThreadState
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
        len(job.trainers) == job.trainers[0].world_size
        and not job.recording.damage
        and all(trainer.log.ended and not trainer.log.notes(notes.Gap) for trainer in job.trainers)
    )


def caveats(job: Job) -> list[str]:
    return list(
        dict.fromkeys(
            [
                *([] if job.is_timed else [untimed_reason(job)]),
                *_about_the_ending(job),
                *job.recording.damage,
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
    device = next(trainer.device for trainer in job.trainers if not trainer.is_timed)
    return (
        f"The job runs on {device}, a device that unstall cannot time. It may go on working while the host waits, so "
        "lost time, its causes, layer times and predictions are unknown. All times and rates are the host's, which may "
        "run ahead of it."
    )


def _about_the_ending(job: Job) -> Iterator[str]:
    trainers = job.trainers
    yield from (f"The job was ended {note.reason}." for each in trainers for note in each.log.notes(notes.Stopped))
    if programs := ended_programs(job):
        yield f"To stop the job at its limit, unstall had to end these programs: {', '.join(programs)}."
    unended, world_size = [each.rank for each in trainers if not each.log.ended], trainers[0].world_size
    if len(unended) == len(trainers) and job.exit_of(trainers[0]):
        yield "The job ended without closing its recording, so its last half second may be missing."
    elif len(unended) == len(trainers):
        yield "The recording has no end: the job is still running, or was killed. This covers what it had written."
    elif unended:
        yield f"The recording of {ranks_named(unended)} has no end: that is still running, or was killed."
    if len(trainers) < world_size:
        missing = sorted(set(range(min(world_size, _MOST_RANKS))) - {trainer.rank for trainer in trainers})
        yield (
            f"Only {len(trainers)} of {world_size} ranks are here, and not {ranks_named(missing)}: "
            "give `unstall report` each host's folder, or see why they never trained."
        )
    attempts = sorted({each.attempt for each in trainers + job.others})
    if len(attempts) > 1:
        place = attempts.index(trainers[0].attempt) + 1
        yield f"The job was started {len(attempts)} times. This covers its longest attempt, number {place}."
    if others := [other for other in job.others if other.attempt == trainers[0].attempt]:
        longest = duration(max(other.loop_s for other in others))
        yield f"{counted(len(others), 'other process', 'other processes')} also ran a loop (up to {longest}), left out."


def _about_gaps(job: Job) -> Iterator[str]:
    for log in job.recording.logs:
        yield from (f"The {note.probe} probe failed and was off: {note.message}" for note in log.notes(facts.Problem))
    if dropped := sum(gap.records for log in job.recording.logs for gap in log.notes(notes.Gap)):
        yield f"{counted(dropped, 'record')} were dropped because the disk was too slow; that time is in `other`."
    if not any(trainer.has_model for trainer in job.trainers):
        yield "No model was seen, so each batch counts as a step and no time counts as useful work."
    if any(job.monitor_of(trainer) is None for trainer in job.trainers):
        yield "No monitor ran on a host of this job, so its CPU, memory and disk figures are unknown."
    if not any(trainer.tallies for trainer in job.trainers):
        yield "No DataLoader was seen, so samples a second are unknown: wrap any other loader in unstall.batches()."


def _about_threads(job: Job) -> Iterator[str]:
    trainer = job.trainers[0]
    log = trainer.log
    others = [
        thread
        for thread in log.threads(STEPS.kind)
        if thread != trainer.thread and np.any(log.marks(thread).activity == Activity.UPDATE)
    ]
    if others:
        steps = counted(sum(len(log.rows(STEPS, thread)) for thread in others), "step")
        yield f"{counted(len(others), 'other thread')} also trained ({steps}), left out."
    if trainer.thread != log.process.pid:
        samples = trainer.sampled
        if samples.weight[samples.state == ThreadState.ON_CPU].sum() >= _COMPUTING_SHARE * trainer.loop_s:
            yield (
                "The loop ran outside the main thread, where a line that computes can be mistaken for the next one "
                "that calls into torch or numpy. Lines in loader workers are not affected."
            )


def _about_the_cap(job: Job) -> Iterator[str]:
    trainer = max(job.ranks_in_detail, key=lambda trainer: trainer.thinned.seconds)
    if not (later := trainer.thinned).seconds:
        return
    if not job.is_timed:
        yield f"The cap on disk (--max-disk) was reached {duration(trainer.loop_s)} in; loaders cover that first part."
        return
    yield (
        f"The cap on disk (--max-disk) was reached {duration(trainer.loop_s)} into the loop. The counts and the ledger "
        f"cover all of it; causes, lines and loaders cover that first part, which waited "
        f"{percent(trainer.lost_s / trainer.loop_s)} of the time. "
        f"The rest waited {percent(later.lost.sum() / later.seconds)}."
    )
    start, end, lost = np.array([[trainer.end], [trainer.end + later.seconds], [later.lost.sum()]])
    for hot in trainer.stacks.spread(start, end, lost).hottest()[:1]:
        yield f"After the cap, the trainer was most often found waiting at {hot.where.file}:{hot.where.line}."


def _about_the_host(job: Job) -> Iterator[str]:
    if (stolen := max(host_use(job, trainer).stolen_share for trainer in job.ranks_in_detail)) >= NOTICEABLE_STEAL:
        yield (
            f"The virtual machine's host took its cores away for {percent(stolen)} of the time. That slows the job, "
            "and can make computing look like waiting for I/O."
        )


def _about_loaders(job: Job) -> Iterator[str]:
    for trainer in job.trainers:
        for loader in trainer.tallies:
            if loader.unrecorded_share > _MISSING_BATCHES_SHARE:
                yield (
                    f"The workers of the {loader.name} loader left no record (they may have started before recording "
                    "did), so what they spent their time on is unknown."
                )
            elif not loader.knows_run_queue:
                yield "This system does not tell how long a thread waits for a core, so that time counts as blocked."
    if job.launch:
        applied = {name for each in job.trainers for loader in each.tallies for name in loader.settings.overrides}
        names = {loader.name for trainer in job.trainers for loader in trainer.tallies}
        for setting in parse_settings(job.launch.settings):
            if setting.name not in applied or not any(map(setting.is_for, names)):
                yield f"--set {setting} was applied to no loader (this job has: {', '.join(sorted(names)) or 'none'})."


def _about_devices(job: Job) -> Iterator[str]:
    for trainer in job.ranks_in_detail:
        yield from trace_caveats(trainer.log)
        yield from layer_caveats(trainer)
        if trainer.has_queue and any(note.probe == "device" for note in trainer.log.notes(facts.Problem)):
            yield "From the device probe's failure on, which waits idled the device is unknown: none counts as lost."
        monitor = job.monitor_of(trainer)
        if trainer.device == "cuda" and monitor is not None and own_gpu(job, trainer) is None:
            failure = monitor.last(notes.NoGpus)
            reason = f"NVML is not usable ({failure.reason})" if failure else "NVML lists no GPU with the job's UUID"
            yield f"{reason}, so GPU utilisation is unknown."
    profiling = profiling_s(job.trainers[0].timeline)
    if profiling >= _PROFILING_SHARE * job.loop_s:
        yield f"{duration(profiling)} of the loop {SPENT_PROFILING}; it is in `other`, and is not lost time."
